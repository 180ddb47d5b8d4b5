"""The size of cells, private names, the order and cost of imports, and the docs' links."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHAPTERS = [path.name.partition("_")[2] for path in sorted(ROOT.glob("nbs/[0-8]_*"))]
CHAPTERS.append("benchmarks")


def cells(path, kind):
    found = json.loads(path.read_bytes())["cells"]
    return ["".join(cell["source"]) for cell in found if cell["cell_type"] == kind]


def our_imports(code):
    nodes = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.ImportFrom)]
    names = [f"{node.module}.{name.name}".split(".") for node in nodes for name in node.names]
    return [".".join(parts[1:3]) for parts in names if parts[0] == "centroid_affinity"]


def test_exported_code_imports_only_from_its_own_chapter_and_earlier_ones():
    seen = 0
    for place, chapter in enumerate(CHAPTERS):
        for path in ROOT.glob(f"nbs/*{chapter}/*.ipynb"):
            exported = [cell for cell in cells(path, "code") if cell.startswith("#| export")]
            for used in our_imports("\n".join(exported)):
                assert used.split(".")[0] in CHAPTERS[: place + 1], f"{path.name} imports {used}"
                seen += 1
    assert seen > 500


def test_reports_and_tutorials_use_only_the_public_api():
    for path in [*ROOT.glob("nbs/9_reports/*.ipynb"), *ROOT.glob("nbs/tutorials/*.ipynb")]:
        code = "\n".join(cells(path, "code"))
        assert not our_imports(code) and not re.search(r"\w\._[a-z]", code), path.name


def test_no_code_cell_is_over_60_lines():
    long = [
        f"{path.name}: {length} lines"
        for path in sorted(ROOT.glob("nbs/*/*.ipynb"))
        for code in cells(path, "code")
        if (length := sum(not line.startswith("#|") for line in code.splitlines())) > 60
    ]
    assert not long, "\n".join(long)


def private_names(tree):
    """The private functions, classes, variables and attributes that a module defines."""
    nodes = list(ast.walk(tree))
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.id for node in stored if isinstance(node, ast.Name)}
    names |= {n.attr for n in stored if isinstance(n, ast.Attribute) and is_own(n)}
    return {name for name in names if re.fullmatch(r"_\w*[^\W_]", name)}


def is_own(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def trespasses(sources):
    """Each use of one of these modules' private names by another module or another object."""
    trees = {name: ast.parse(source) for name, source in sources.items()}
    private = {name: private_names(tree) for name, tree in trees.items()}
    ours = set().union(*private.values())
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{name} imports {a.name}" for a in node.names if a.name in ours)
            elif isinstance(node, ast.Attribute) and node.attr in ours:
                is_inherited = node.attr not in private[name]
                if is_inherited or not is_own(node):
                    yield f"{name} uses {ast.unparse(node)}"


def test_trespasses_are_recognised():
    owner = "class A:\n def _f(self): self._x = self._f()"
    other = "from a import _f\nitem._x, self._f, item._asdict(), item.__class__"
    found = sorted(trespasses({"a": owner, "b": other}))
    assert found == ["b imports _f", "b uses item._x", "b uses self._f"]


def test_exported_code_leaves_others_private_names_alone():
    paths = sorted(ROOT.glob("centroid_affinity/**/*.py"))
    found = [*trespasses({str(p.relative_to(ROOT)): p.read_text("utf-8") for p in paths})]
    assert paths and not found, "\n".join(dict.fromkeys(found))


def test_the_benchmarks_load_on_first_use():
    script = """
import sys, centroid_affinity as ca, centroid_affinity.cli
assert "centroid_affinity.benchmarks" not in sys.modules
assert "benchmark" in dir(ca) and not hasattr(ca, "benchmarck")
for found in ca.benchmark, ca.pages.benchmarks_summary, ca.pages.benchmarks_table:
    assert found.__module__.startswith("centroid_affinity.benchmarks.")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_importing_loads_nothing_heavy_beyond_torch():
    script = (
        "import sys, torch, numpy; before = set(sys.modules); import centroid_affinity; "
        "print(*{m.partition('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(loaded) - {"numpy", "__mp_main__"} == {"centroid_affinity"}


def test_every_link_leads_somewhere():
    pages = {
        path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    }
    pages |= {path: "\n".join(cells(path, "markdown")) for path in ROOT.glob("nbs/**/[!.]*.ipynb")}
    links = [
        (path, target)
        for path, text in pages.items()
        for target in re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)[#)]", text)
    ]
    assert len(links) > 50
    assert [
        (path.name, target) for path, target in links if not (path.parent / target).exists()
    ] == []


def test_the_readmes_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    exec(example, {})
    assert re.search(r"painted bar +True.*coin flip +False", capsys.readouterr().out, re.S)
    assert (tmp_path / "digits/audit.html").is_file()

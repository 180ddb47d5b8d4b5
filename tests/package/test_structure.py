"""The order of imports, what importing costs, and the links and examples in the docs."""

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
    assert "r2_held_out" in capsys.readouterr().out

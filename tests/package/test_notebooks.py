"""Every notebook's examples, run against the exported package."""

import importlib
import json
import linecache
import re
import symtable
import sys
import types
from pathlib import Path

import pytest

from centroid_affinity.core import errors

ROOT = Path(__file__).parents[2]
NOTEBOOKS = [path for path in sorted(ROOT.glob("nbs/**/*.ipynb")) if ".ipynb_" not in str(path)]
LESSONS = [path for path in NOTEBOOKS if path.parent.name != "9_reports"]
EXPORTED = re.compile(r"#\| exporti?: true")


def code_of(path):
    cells = json.loads(path.read_bytes())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def globals_in(scope):
    """The global names that a function or class reads, at any depth."""
    own = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return own.union(*map(globals_in, scope.get_children()))


def definitions(code):
    """The names that a cell binds, and for each function among them the globals that it reads."""
    cell = symtable.symtable(code, "cell", "exec")
    names = {s.get_name(): set() for s in cell.get_symbols() if s.is_assigned() or s.is_imported()}
    functions = [f for f in cell.get_children() if isinstance(f, symtable.Function)]
    return names | {f.get_name(): globals_in(f) for f in functions if f.get_name() in names}


def reached(names, defined):
    """The names, and all that the exported functions among them read in turn."""
    further = set(names).union(*(defined.get(name, ()) for name in names))
    return further if further == names else reached(further, defined)


def run(cells, title, notebook):
    """Run the cells in order, with the package's own objects in place of each exported cell.

    So the examples test what users import, and still see only what the cells above have defined.
    """
    exported = {n: definitions(code) for n, code in enumerate(cells) if EXPORTED.match(code)}
    module, defined = {}, {}
    for number, code in enumerate(cells):
        place = f"{title}, code cell {number}"
        if target := re.match(r"#\| default_exp: (\S+)", code):
            name = f"centroid_affinity.{target[1]}".removesuffix(".__init__")
            module = vars(importlib.import_module(name))
        elif number in exported:
            defined |= exported[number]
            notebook.update({name: module[name] for name in exported[number] if name in module})
        elif not code.startswith("#| eval: false"):
            # A module's function would find a later cell's names, which the notebook's cannot.
            later = {name for n, names in exported.items() if n > number for name in names}
            read = globals_in(symtable.symtable(code, place, "exec")) - set(definitions(code))
            if early := (reached(read, defined) & later) - {*defined, *notebook}:
                raise NameError(f"{place} needs {sorted(early)}, which a later cell defines")
            linecache.cache[place] = len(code), None, code.splitlines(keepends=True), place
            exec(compile(code, place, "exec"), notebook)


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch, request):
    if path.stem == "2_neurons_behind_a_token":  # the one lesson that needs pretrained weights
        request.getfixturevalue("data_folder")
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    monkeypatch.chdir(tmp_path)
    run(code_of(path), path.name, vars(notebook))


def test_a_name_fails_before_its_cell_and_is_the_packages_own_after_it():
    target = "#| default_exp: core.errors"
    some = "#| exporti: true\ndef some(items): ..."
    suggest = "#| exporti: true\ndef suggest(name, options): return some(options)"
    example = "said = suggest('x', ['a'])"
    for early in ([example, some, suggest], [suggest, example, some]):
        with pytest.raises(NameError, match="later cell"):
            run([target, *early], "early", {})
    run([target, some, suggest, example], "in order", notebook := {})
    assert notebook["suggest"] is errors.suggest and "'a'" in notebook["said"]
    assert "check_choice" not in notebook


def test_package_is_what_the_notebooks_export(tmp_path):
    from nbdev.export import nb_export

    for path in NOTEBOOKS:
        nb_export(str(path), tmp_path / "centroid_affinity")

    def modules(folder):
        # A header names the notebook by a path that depends on the folder exported to.
        return {
            str(path.relative_to(folder)): re.sub(
                r"(\.\./)+\S*?(?=nbs/)", "", path.read_text("utf-8")
            )
            for path in folder.rglob("*.py")
            if path.name != "_modidx.py"
        }

    assert modules(ROOT / "centroid_affinity") == modules(tmp_path / "centroid_affinity"), (
        "run `make export`"
    )

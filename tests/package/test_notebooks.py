"""Every notebook's examples, run against the exported package."""

import importlib
import json
import linecache
import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = [path for path in sorted(ROOT.glob("nbs/**/*.ipynb")) if ".ipynb_" not in str(path)]
LESSONS = [path for path in NOTEBOOKS if path.parent.name != "9_reports"]


def code_of(path):
    cells = json.loads(path.read_bytes())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch, request):
    if path.stem == "2_neurons_behind_a_token":  # the one lesson that needs pretrained weights
        request.getfixturevalue("data_folder")
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    monkeypatch.chdir(tmp_path)
    for number, code in enumerate(code_of(path)):
        if target := re.match(r"#\| default_exp: (\S+)", code):
            # The module stands in for the exported cells, so this tests what users import.
            module = f"centroid_affinity.{target[1]}".removesuffix(".__init__")
            names = vars(importlib.import_module(module))
            vars(notebook).update({k: v for k, v in names.items() if not k.startswith("__")})
        elif not re.match(r"#\| (exporti?: true|eval: false)", code):
            name = f"{path.name}, code cell {number}"
            linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
            exec(compile(code, name, "exec"), vars(notebook))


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

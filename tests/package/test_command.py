"""The command line and plain papermill, run as a user would run them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import papermill
import pytest
from PIL import Image

import centroid_affinity as ca
from centroid_affinity.cli import _from_file, main
from centroid_affinity.parameters import (
    checked_parameters,
    parameters_of,
    read_report,
    report_notebooks,
)
from centroid_affinity.run_folder import OUTPUTS, present_outputs

COMMAND = str(Path(sys.executable).with_name("centroid-affinity"))
NETS = """
import torch
from torchvision.transforms.functional import to_tensor

def build():
    torch.manual_seed(0)
    layers = torch.nn.Flatten(), torch.nn.Linear(48, 8), torch.nn.GELU(), torch.nn.Linear(8, 8)
    return torch.nn.Sequential(*layers), to_tensor
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working folder with a model and some images, and awkward characters in its paths."""
    home, draw = tmp_path / "été 2024", np.random.default_rng(0)
    for name in ("chat", "chien"):
        (folder := home / "mes photos" / name).mkdir(parents=True)
        for number in range(40):
            pixels = draw.integers(100, size=(4, 4, 3), dtype=np.uint8) + 30 * len(name)
            Image.fromarray(pixels).save(folder / f"{number}.png")
    (home / "nets.py").write_text(NETS)
    monkeypatch.chdir(home)
    return home


def test_list_explains_every_parameter(capsys):
    assert main(["list"]) == 0
    listing = capsys.readouterr().out
    for name in report_notebooks():
        assert f"\n{name}: " in f"\n{listing}"
        for parameter in parameters_of(read_report(name)).values():
            assert parameter.help and parameter.help in listing, (name, parameter.name)


def test_help_after_a_name_explains_that_reports_parameters(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["report", "bias", "--help"])
    said = capsys.readouterr().out
    assert "--parameter" in said and "draw the map of the atoms" in said


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own.py:broken", r"^[^\n]*RuntimeError: .*Missing key.* \(own.py, line 4\)\.$"),
        ("own.py:absent", r"There is no function absent in own.py\.$"),
        ("own.py:nothing", "must return a torch.nn.Module"),
        ("absent.py:build", r"No such file.*absent\.py'\.$"),
        ("absent_module:build", r"No module named 'absent_module'\.$"),
    ],
)
def test_a_function_that_builds_no_model_is_named(home, name, message):
    broken = "def broken():\n    torch.nn.Linear(1, 1).load_state_dict({})\n"
    Path("own.py").write_text(f"import torch\ndef nothing(): pass\n{broken}")
    with pytest.raises(ca.InputError, match=message):
        ca.extract(name, ca.digits())


def test_a_function_may_train_its_model(home):
    Path("own.py").write_text(
        "import torch\n"
        "def build():\n"
        "    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))\n"
        "    model(torch.ones(1, 64)).sum().backward()\n"
        "    return model\n"
    )
    assert ca.extract("own.py:build", ca.digits(), "1")["activations"].width == 3


@pytest.mark.parametrize("name", report_notebooks())
def test_papermill_knows_every_parameter(name):
    known = papermill.inspect_notebook(str(report_notebooks()[name]))
    assert list(known) == list(parameters_of(read_report(name)))


def test_default_audit_is_one_file_that_needs_no_network(tmp_path, capsys):
    assert main(["report", "audit", "-o", str(tmp_path), "-p", "steps", "50"]) == 0
    assert str(tmp_path / "audit.html") in capsys.readouterr().out
    page = (tmp_path / "audit.html").read_text("utf-8")
    assert not re.search(r"""(src|href)=["'](?!data:|#)|url\(|@import""", page)
    assert page.count("<h1>") == 1
    record = json.loads((tmp_path / "metrics.json").read_text())
    assert record["parameters"]["steps"] == 50 and record["versions"]["torch"]
    assert "centroids" in record["metrics"] and str(tmp_path) not in page
    # Every file of the run is one that the next run would look for before it starts.
    declared = {
        *present_outputs(tmp_path, OUTPUTS["audit"], record["parameters"]),
        *tmp_path.glob("audit.*"),
    }
    assert declared == {tmp_path / name for name in record["files"] if "/weights-" not in name}
    assert (tmp_path / "audit.ipynb").is_file() and (tmp_path / "centroids-sae").is_dir()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_own_model_from_yaml_then_a_failure(home, capsys):
    settings = (
        "model: nets:build\ndata: mes photos\ncomponent: '1:3'\nspaces: [centroids]\nsteps: 20"
    )
    Path("réglages.yaml").write_text(settings, "utf-8")
    command = [
        "report",
        "audit",
        "-o",
        "le rapport",
        "-f",
        "réglages.yaml",
        "-p",
        "expansion",
        "0.25",
    ]
    assert main(command) == 0
    before = files_in(home / "le rapport")
    page = before[home / "le rapport/audit.html"].decode()
    assert "nets:build" in page and "mes photos" in page

    (home / "mes photos/chat/cassé.JPG").write_bytes(b"not a photograph")
    capsys.readouterr()
    assert main(command) == 1
    assert re.fullmatch(r"centroid-affinity: Cannot read .*cassé\.JPG.*\n", capsys.readouterr().err)
    assert {path: path.read_bytes() for path in before} == before


def test_plain_papermill(home):
    given = {
        "model": "nets.py:build",
        "data": "mes photos",
        "k": "2,3",
        "steps": "20",
        "out": "2024",
    }
    options = [part for pair in given.items() for part in ("-p", *pair)]
    Path("réglages.yaml").write_text("expansion: 0.5\nkind: [topk]\n")
    command = [sys.executable, "-m", "papermill", report_notebooks()["sweep"], "done.ipynb"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [*command, *options, "-f", "réglages.yaml"], check=True, env=os.environ | {"PATH": path}
    )
    cells = json.loads(Path("2024/metrics.json").read_text())["metrics"]
    found = [(cell["k"], cell["expansion"], cell["error"]) for cell in cells]
    assert found == [(2, 0.5, None), (3, 0.5, None)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adit"], "Did you mean 'audit'"),
        (["audit", "-p", "modle", "x"], "Did you mean 'model'"),
        (["audit", "-p", "k", "2.5"], "must be int"),
        (["audit", "-f", "absent.yaml"], "Cannot read the parameters"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(tmp_path, capsys, arguments, message):
    assert main(["report", *arguments, "-o", str(tmp_path / "out")]) == 1
    said = capsys.readouterr().err
    assert message in said and said.count("\n") == 1 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "saved",
    [
        "data: été\nk: 4\nsteps: ~\n".encode(),
        "data: été\r\nk: '4'\r\nsteps:\r\n".encode("utf-8-sig"),
        "data: été\nk: 4  # few\nsteps: null".encode("utf-16"),
        "data:\xa0été\nk:\xa04\nsteps: None".encode(),
    ],
)
def test_yaml_as_people_save_it(tmp_path, saved):
    (tmp_path / "p.yaml").write_bytes(saved)
    given = checked_parameters("audit", _from_file(tmp_path / "p.yaml"))
    assert given == {"data": "été", "k": 4, "steps": None}


def test_empty_yaml_does_not_run_the_defaults(tmp_path, capsys):
    (tmp_path / "p.yaml").touch()
    assert main(["report", "audit", "-f", str(tmp_path / "p.yaml"), "-o", str(tmp_path)]) == 1
    assert "must hold lines" in capsys.readouterr().err


def test_extract_and_train_under_torchrun(home):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def jobs(folder):
        extract = ["extract", "nets:build", "mes photos", "--component", "1:3", "--batch-size", "8"]
        train = ["train", f"{folder}/rows", "--k", "2", "--steps", "20", "--precision", "float32"]
        return [*extract, "-o", f"{folder}/rows"], [*train, "-o", f"{folder}/sae"]

    for alone, together in zip(jobs("one"), jobs("two"), strict=True):
        subprocess.run([COMMAND, *alone, "--device", "cpu"], check=True, timeout=600)
        command = [*launch, "-m", "centroid_affinity", *together, "--device", "cpu"]
        said = subprocess.check_output(command, text=True, timeout=600, env=loopback)
        assert said.count(str(home / "two")) == 1
    one, two = (ca.load(f"{folder}/rows")["centroids"].tensor() for folder in ("one", "two"))
    assert len(one) == 80 and one.equal(two)
    assert (ca.load("one/sae").atoms - ca.load("two/sae").atoms).abs().max() < 1e-4


def test_finished_work_is_replaced_only_with_the_flag(home, capsys):
    shutil.copytree("mes photos", "autres", ignore=shutil.ignore_patterns("0.png"))
    extract = ["extract", "nets:build", "-o", "rows", "--component", "1:3"]
    train = ["train", "rows", "-o", "sae", "--steps", "5", "--k"]
    for job, first, second in ((extract, "mes photos", "autres"), (train, "2", "3")):
        assert main([*job, first]) == 0
        assert main([*job, second]) == 1 and "--overwrite" in capsys.readouterr().err
        assert main([*job, second, "--overwrite"]) == 0
    assert ca.load("sae").k == 3


def test_the_device_check_runs_on_a_cpu(capsys):
    assert main(["check", "--device", "cpu", "--small"]) == 0
    assert "cone_fit" in capsys.readouterr().out


def test_benchmarks_report_at_a_small_size(tmp_path, tiny_vit):
    page = ca.run_report("benchmarks", tmp_path, {"small": True, "model": tiny_vit})
    lines = json.loads((tmp_path / "metrics.json").read_text())["metrics"]
    for work in ("Extraction", "Centroids", "neuron_attribution", "TopK", "cone_fit", "partition"):
        assert any(work in line["work"] for line in lines) and work in page.read_text("utf-8")


def test_gpu_report_at_its_small_size(tmp_path, data_folder):
    given = {"full": False, "imagenette": data_folder / "imagenette"}
    page = ca.run_report("gpu", tmp_path, given).read_text("utf-8")
    assert "tests no claim" in page
    for name in ("polygons", "mnist", "dino", "circuit", "cones", "bottlenecks", "vote"):
        assert len((tmp_path / f"{name}.csv").read_text("utf-8").splitlines()) > 1

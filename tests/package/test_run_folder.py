"""A report's folder holds one whole run, nothing of yours is lost, and no local path is sent."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest

import centroid_affinity as ca
from centroid_affinity import run_folder, runner
from centroid_affinity.cli import main
from centroid_affinity.parameters import parameters_of, read_report, report_notebooks

STORED = Path(__file__).parents[1] / "stored/v1"
CELL = "cells/" + "0" * 32 + ".json"
WHOLE_RUN = """
import json, warnings
import centroid_affinity as ca
from pathlib import Path
report = ca.pages.Report("audit", globals())
Path(cache).mkdir(exist_ok=True)
Path(cache, f"seed-{seed}").touch()
(report.out / "centroids-concepts.csv").write_text(f"seed,data\\n{seed},{data}")
warnings.warn_explicit("Beware", UserWarning, ca.__file__, 1)
display(ca.pages.heading(f"{model} on {data}"))
assert seed != 13, "unlucky"
report.finish({"model": model})
"""


def tiny_audit(code):
    """The audit's title and parameters, and then only this code."""
    notebook = read_report("audit")
    notebook.cells[2:] = [nbformat.v4.new_code_cell(code)]
    return notebook


def start(name, out, **given):
    """A report as plain papermill or JupyterLab starts it, and the notebook's variables."""
    defaults = {key: p.default for key, p in parameters_of(read_report(name)).items()}
    namespace = {**defaults, "out": out, **given}
    return ca.pages.Report(name, namespace), namespace


def run(name, out, files=(), **given):
    report, _ = start(name, out, **given)
    write(report.out, dict(files))
    report.finish({})


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def held(folder):
    """The folder's visible files, by name."""
    paths = [path for path in folder.rglob("*") if path.is_file() and ".report" not in path.parts]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_every_report_declares_what_it_writes():
    assert set(run_folder.OUTPUTS) == set(report_notebooks())


@pytest.mark.parametrize(
    ("report", "name", "text"),
    [
        ("audit", "audit.ipynb", "{}"),
        ("audit", "audit.html", "<p>"),
        ("audit", "metrics.json", '{"report": "audit", "accuracy": 0.9}'),
        ("audit", "metrics.json", "[0.9]"),
        ("audit", "metrics.json", "not JSON"),
        ("audit", "centroids-concepts.csv", "a,b"),
        ("audit", "centroids-sae/dictionary.json", "{}"),
        ("audit", "centroids-sae", "a file"),
        ("audit", "audit.html/index.html", "a folder"),
        ("bottlenecks", "cbm-joint/dictionary.json", "{}"),
        ("polygons", "star-relu.safetensors", ""),
        ("gpu", "dino.csv", "a,b"),
    ],
)
def test_a_file_in_the_way_is_refused_before_the_work(tmp_path, capsys, report, name, text):
    write(tmp_path, {name: text})
    assert main(["report", report, "-o", str(tmp_path)]) == 1
    said = capsys.readouterr().err
    assert name.split("/")[0] in said and re.search("--overwrite|Move it", said)
    assert held(tmp_path) == {name: text.encode()} and len([*tmp_path.iterdir()]) == 1


def test_overwrite_replaces_only_what_is_in_the_way(tmp_path):
    write(tmp_path, dict.fromkeys(["metrics.json", "walks.csv", "notes.csv"], "mine"))
    with pytest.raises(ca.InputError, match="would replace"):
        start("mnist", tmp_path, overwrite="false")
    run("mnist", tmp_path, {"walks.csv": "ours"}, overwrite="true")
    after = held(tmp_path)
    assert json.loads(after.pop("metrics.json"))["report"] == "mnist"
    assert after == {"walks.csv": b"ours", "notes.csv": b"mine"}


def test_a_rerun_replaces_the_whole_run_and_nothing_else(tmp_path):
    run("audit", tmp_path, {f"{s}-sae/weights-1": "1" for s in ("activations", "centroids", "x")})
    mine = dict.fromkeys(["centroids-sae/notes", "my-sae/dictionary.json", "features/a"], "mine")
    write(tmp_path, mine)
    run("audit", tmp_path, {"centroids-sae/weights-2": "2"})
    assert set(held(tmp_path)) == {"metrics.json", "centroids-sae/weights-2", *mine}
    assert not (tmp_path / "activations-sae").exists()


def test_another_reports_run_needs_overwrite_and_then_goes_as_a_whole(tmp_path):
    run("mnist", tmp_path, {"walks.csv": "1"})
    with pytest.raises(ca.InputError, match="holds a run of the mnist report"):
        start("circuit", tmp_path)
    run("circuit", tmp_path, {"neurons.csv": "2"}, overwrite=True)
    assert set(held(tmp_path)) == {"metrics.json", "neurons.csv"}


def test_a_file_that_appears_during_the_run_is_kept_and_so_is_the_run(tmp_path):
    report, _ = start("mnist", tmp_path)
    write(report.out, {"walks.csv": "ours"})
    write(tmp_path, {"walks.csv": "mine"})
    with pytest.raises(ca.InputError, match="The finished run is in"):
        report.finish({})
    assert held(tmp_path) == {"walks.csv": b"mine"}
    assert (report.out / "walks.csv").read_text() == "ours"


def test_a_run_with_no_list_of_files_is_replaced_as_a_whole(tmp_path):
    record = {"report": "audit", "parameters": {"spaces": ["inputs"]}, "metrics": {}}
    earlier = {
        "metrics.json": json.dumps({**record, "versions": {"centroid_affinity": "0.1.0"}}),
        "audit.html": '<body><main class="ca">',
        "audit.ipynb": json.dumps({"metadata": {"papermill": {"output_path": None}}}),
        "inputs-concepts.csv": "a,b",
    }
    names = ["embedding-concepts.csv", "inputs-atoms.csv", "inputs-sae/notes", "features/a"]
    mine = dict.fromkeys(names, "mine")
    shutil.copytree(STORED / "sae-topk", tmp_path / "inputs-sae")
    write(tmp_path, earlier | mine)
    run("audit", tmp_path)
    assert set(held(tmp_path)) == {"metrics.json", *mine}

    write(tmp_path, earlier | {"audit.ipynb": "{}"})
    with pytest.raises(ca.InputError, match=r"would replace '[^,]*audit\.ipynb'\."):
        ca.run_report("audit", tmp_path)


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    run("mnist", out := tmp_path / "out", {"walks.csv": "1"})
    record = json.loads((out / "metrics.json").read_text())
    outside = shutil.copy(out / "walks.csv", tmp_path / "copy.csv")
    record["files"] |= dict.fromkeys(["../copy.csv", str(outside)], record["files"]["walks.csv"])
    write(out, {"metrics.json": json.dumps(record)})
    run("mnist", out)
    assert outside.exists() and not (out / "walks.csv").exists()


def test_one_writer_at_a_time(tmp_path):
    start("mnist", tmp_path)
    report, _ = start("mnist", tmp_path)  # the same notebook, started again
    write(report.out, {"walks.csv": "first"})
    with ThreadPoolExecutor(1) as other:
        with pytest.raises(ca.InputError, match="Another run is writing"):
            other.submit(run, "mnist", tmp_path).result()
        report.finish({})
        assert held(tmp_path)["walks.csv"] == b"first"
        other.submit(run, "mnist", tmp_path, {"walks.csv": "second"}).result()
    assert held(tmp_path)["walks.csv"] == b"second"


def test_the_last_cell_may_run_twice(tmp_path):
    report, _ = start("mnist", tmp_path)
    report.save_table("walks", pd.DataFrame({"a": [1]}))
    for n in (1, 2):
        report.save_table("paths", pd.DataFrame({"a": [n]}))
        shutil.copytree(STORED / "sae-topk", report.out / "sae")  # needs the name to be free
        report.finish({})
    assert [pd.read_csv(tmp_path / f"{name}.csv").a[0] for name in ("walks", "paths")] == [1, 2]
    run("mnist", tmp_path)
    assert set(held(tmp_path)) == {"metrics.json"}


def test_caches_lie_outside_the_run(tmp_path):
    for name, cache in {"audit": tmp_path / "features", "dino": tmp_path}.items():
        assert start(name, tmp_path)[1]["cache"] == str(cache)
    assert start("audit", tmp_path, cache="elsewhere")[1]["cache"] == "elsewhere"
    write(start("sweep", tmp_path)[0].out, {CELL: "1", "sweep.csv": "never finished"})
    for _ in range(2):
        report, _ = start("sweep", tmp_path)
        assert (report.out / CELL).read_text() == "1"
        report.finish({})
        assert set(held(tmp_path)) == {"metrics.json", CELL}
    shutil.rmtree(tmp_path / "cells")
    assert not (start("sweep", tmp_path)[0].out / CELL).exists()


@pytest.mark.parametrize("moves", range(3))
def test_a_crash_while_publishing_mixes_no_runs(tmp_path, monkeypatch, moves):
    run("mnist", tmp_path, {"mnist.html": "0", "walks.csv": "0"})
    steps = [shutil.move] * moves
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(shutil, "move", lambda *paths: steps.pop()(*paths))
        run("mnist", tmp_path, {"mnist.html": "1", "walks.csv": "1"}, seed=1)
    left = held(tmp_path)
    assert len(left) == moves and "mnist.html" not in left and b"0" not in left.values()
    run("mnist", tmp_path, {"mnist.html": "2", "walks.csv": "2"})
    assert held(tmp_path)["walks.csv"] == b"2"


def test_ctrl_c_while_publishing_waits_for_the_last_file(tmp_path, monkeypatch, request):
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    move = shutil.move

    def interrupted(source, target):
        if target.name == "walks.csv":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        move(source, target)

    monkeypatch.setattr(shutil, "move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run("mnist", tmp_path, {"mnist.html": "1", "walks.csv": "1"})
    assert set(held(tmp_path)) == {"metrics.json", "mnist.html", "walks.csv"}


def test_a_run_a_failure_and_a_rerun_in_a_kernel(tmp_path, monkeypatch):
    home = tmp_path / "someone"
    write(home, {"l'été/chat/1.png": "", "code/nets.py": "", "audit/audit.html": "mine"})
    (scratch := home / ("{long}" * 20)).mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(runner, "read_report", lambda name: tiny_audit(WHOLE_RUN))
    out, given = home / "audit", {"model": f"{home}/code/nets.py:build", "data": home / "l'été"}

    ca.run_report("audit", out, given, overwrite=True)
    first = held(out)
    assert "nets.py:build on l&#39;été" in first["audit.html"].decode()
    assert "Beware" in str(nbformat.read(out / "audit.ipynb", 4).cells[-1].outputs)
    assert json.loads(first["metrics.json"])["parameters"]["data"] == "l'été"
    for private in ("someone", str(tmp_path), str(Path(ca.__file__).parent)):
        assert [name for name, content in first.items() if private.encode() in content] == []

    with pytest.raises(ca.ReportError, match="AssertionError: unlucky") as caught:
        ca.run_report("audit", out, {**given, "seed": 13})
    (failed,) = out.glob("audit.failed-*.ipynb")
    assert str(failed) in str(caught.value) and b'"evalue": "unlucky"' in failed.read_bytes()
    assert held(out) == first | {failed.name: failed.read_bytes(), "features/seed-13": b""}

    write(out, {"audit.failed-00000000.ipynb": "edited"})
    ca.run_report("audit", out, {**given, "seed": 2})
    kept = {"features/seed-13", "features/seed-2", "audit.failed-00000000.ipynb"}
    assert set(held(out)) == {*first, *kept}
    assert pd.read_csv(out / "centroids-concepts.csv").values.tolist() == [[2, "l'été"]]


def test_a_killed_kernel_is_a_report_error(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "read_report", lambda name: tiny_audit("import os; os._exit(9)"))
    with pytest.raises(ca.ReportError, match=r"kernel was killed.*audit\.failed-"):
        ca.run_report("audit", tmp_path)


ENDLESS = """
import subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
while True:
    print("Working", file=sys.stderr, flush=True)
"""
COMMAND = """
import sys, nbformat
from centroid_affinity import cli, runner
runner.read_report = lambda name: nbformat.read("endless.ipynb", 4)
sys.exit(cli.main(["report", "audit", "-o", "out"]))
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "kill"])
def test_an_interruption_is_one_line_and_leaves_the_earlier_run(tmp_path, stop):
    run("audit", out := tmp_path / "out", {"audit.html": "earlier"})
    before = held(out)
    nbformat.write(tiny_audit(ENDLESS), tmp_path / "endless.ipynb")
    # A background job inherits an ignored SIGINT, which a terminal's command does not.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"stderr": subprocess.PIPE, "start_new_session": True, "preexec_fn": listen}
    with subprocess.Popen([sys.executable, "-c", COMMAND], cwd=tmp_path, **options) as command:
        try:
            assert any(b"Working" in line for line in command.stderr)
            children = psutil.Process(command.pid).children(recursive=True)
            with pytest.raises(ca.InputError, match="Another run is writing"):
                start("audit", out)
        finally:
            os.killpg(command.pid, stop)
        said = command.stderr.read().decode()
    assert command.returncode == 130
    assert said.replace("Working", "").strip() == "centroid-affinity: interrupted."
    assert len(children) == 2
    for survivor in psutil.wait_procs(children, timeout=2)[1]:
        with suppress(psutil.NoSuchProcess):
            assert survivor.status() == psutil.STATUS_ZOMBIE  # dead, and not yet collected
    (failed,) = out.glob("audit.failed-*.ipynb")
    assert held(out) == before | {failed.name: failed.read_bytes()}

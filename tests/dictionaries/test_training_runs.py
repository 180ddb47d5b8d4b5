"""Training that is stopped, shared between processes, or larger than memory."""

import errno
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.core.processes import ProcessGroup, sole_writer
from centroid_affinity.core.rows import as_rows
from centroid_affinity.data.digits import digits
from centroid_affinity.dictionaries import checkpoints, training
from centroid_affinity.dictionaries.families import FAMILIES, _set_aside

TRAIN, TEST = (part.tensors[0].flatten(1) for part in digits().values())
PREAMBLE = """
import os, signal, sys, torch, centroid_affinity as ca
from centroid_affinity.dictionaries import checkpoints, training
from centroid_affinity.dictionaries.families import FAMILIES
folder = sys.argv[1]
x = torch.load(f"{folder}/x.pt")
"""


def run_script(folder, body, *launcher):
    torch.save(TRAIN, folder / "x.pt")
    (folder / "script.py").write_text(PREAMBLE + body)
    command = [sys.executable, *launcher, folder / "script.py", folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def same(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def saved_step(folder):
    return json.loads((folder / "checkpoint.json").read_text())["step"]


@pytest.mark.parametrize(
    ("kind", "recipe"), [*((kind, "default") for kind in FAMILIES), ("topk", "plain")]
)
def test_a_full_disk_loses_only_the_last_checkpoint(kind, recipe, tmp_path, monkeypatch):
    options, calls = {"k": 2, "expansion": 4, "steps": 40, "recipe": recipe}, iter(range(10**6))

    def fsync(descriptor):
        if next(calls) >= 2 * 13:  # two files to a checkpoint
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ca.InputError, match=r"No space.*again"):
        patch.setattr(checkpoints, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
        patch.setattr(os, "fsync", fsync)
        ca.fit_sae(TRAIN, kind, out=tmp_path, **options)
    assert saved_step(tmp_path) == 13
    monkeypatch.setattr(training, "_initialise", lambda *_: pytest.fail("the run began again"))
    resumed = ca.fit_sae(TRAIN, kind, out=tmp_path, **options)
    finished = ca.fit_sae(TRAIN, kind, out=tmp_path, **options)
    monkeypatch.undo()
    unbroken = ca.fit_sae(TRAIN, kind, **options)
    assert (
        same(resumed, unbroken) and same(finished, unbroken) and same(ca.load(tmp_path), unbroken)
    )


def test_a_run_killed_in_the_middle_of_a_write_resumes(tmp_path):
    body = f"""
torch.set_num_threads({torch.get_num_threads()})
checkpoints._SECONDS_BETWEEN_CHECKPOINTS, calls = -1, iter(range(10**6))
os.fsync = lambda _: next(calls) == 2 * 17 + 1 and os.kill(os.getpid(), signal.SIGKILL)
ca.fit_sae(x, "jumprelu", steps=40, out=f"{{folder}}/sae")
"""
    assert run_script(tmp_path, body).returncode == -signal.SIGKILL
    out = tmp_path / "sae"
    assert saved_step(out) == 17 and len(list(out.glob("checkpoint-*"))) == 2
    resumed = ca.fit_sae(TRAIN, "jumprelu", steps=40, out=out)
    assert same(resumed, ca.fit_sae(TRAIN, "jumprelu", steps=40))
    assert len(list(out.glob("checkpoint-*"))) == 1 and not list(out.glob(".*.partial"))


def test_a_checkpoint_of_other_rows_is_not_continued(tmp_path):
    changed = TRAIN.clone()
    changed[700, 20] += 1
    ca.fit_sae(TRAIN, steps=10, out=tmp_path)
    again = ca.fit_sae(changed, steps=10, out=tmp_path, overwrite=True)
    assert same(again, ca.fit_sae(changed, steps=10))


def test_a_damaged_checkpoint_is_named(tmp_path):
    ca.fit_sae(TRAIN, steps=5, out=tmp_path)
    (path,) = tmp_path.glob("checkpoint-*")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ca.FormatError, match=f"{path.name} is damaged"):
        ca.fit_sae(TRAIN, steps=5, out=tmp_path)


def test_a_second_writer_is_refused_and_changes_nothing(tmp_path):
    first = ca.fit_sae(TRAIN, steps=5, out=tmp_path)
    with sole_writer(tmp_path, ProcessGroup()), pytest.raises(ca.InputError, match="Another run"):
        ca.fit_sae(TRAIN, steps=5, seed=1, out=tmp_path)
    assert same(ca.load(tmp_path), first)


def test_rows_kept_aside_come_from_whole_images():
    rows = replace(as_rows(TRAIN[:1000]), sample=torch.arange(1000) // 20)
    kept, aside = (part.rows.sample.tolist() for part in _set_aside(training.Examples(rows), 0))
    assert len(aside) == 100 and len(kept) == 900 and not set(kept) & set(aside)


def test_two_processes_train_as_one(tmp_path):
    body = """
import atexit, pathlib
threads = pathlib.Path("/proc/self/task")
atexit.register(lambda: print(*(name.read_text() for name in threads.glob("*/comm"))))
rank, found = int(os.environ["RANK"]), {}
options = dict(k=4, expansion=4, batch_size=255, precision="float32", device="cpu")
for kind in FAMILIES:
    found[kind] = ca.fit_sae(x, kind, steps=20, **options).atoms
found["plain"] = ca.fit_sae(x, steps=20, recipe="plain", **options).atoms
found["long"] = ca.fit_sae(x, steps=200, out=f"{folder}/sae", **options).atoms
try:
    ca.fit_sae(x[rank::2], device="cpu")
except ca.InputError as error:
    found["refusal"] = str(error)
torch.save(found, f"{folder}/{rank}.pt")
"""
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    loopback = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    result = run_script(tmp_path, body, *launcher.split(), *loopback.split())
    assert result.returncode == 0, result.stderr
    assert "gloo" not in result.stdout  # a thread that is left at exit can abort the process
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    options = {"k": 4, "expansion": 4, "batch_size": 255, "precision": "float32", "device": "cpu"}
    for kind in FAMILIES:
        assert torch.equal(first[kind], second[kind]), kind
        alone = ca.fit_sae(TRAIN, kind, steps=20, **options).atoms
        assert (first[kind] - alone).abs().max() < 1e-4, kind
    plain = ca.fit_sae(TRAIN, steps=20, recipe="plain", **options).atoms
    assert (first["plain"] - plain).abs().max() < 1e-4
    together, alone = ca.load(tmp_path / "sae"), ca.fit_sae(TRAIN, steps=200, **options)
    assert torch.equal(together.atoms, second["long"])
    scores = [ca.evaluate(sae, TEST).explained_variance for sae in (together, alone)]
    assert abs(scores[0] - scores[1]) < 0.01
    assert "whole of x" in first["refusal"] and "whole of x" in second["refusal"]


def test_no_read_is_larger_for_a_larger_table():
    def largest_read(n):
        sizes = []

        def read(index):
            sizes.append(len(index))
            return TRAIN[index % len(TRAIN)]

        ca.fit_sae(replace(as_rows(torch.zeros(n, 1)), _read=read, width=64), "batchtopk", steps=3)
        return max(sizes)

    assert largest_read(2_000_000) == largest_read(200_000) <= 4096


@pytest.mark.parametrize(("factor", "is_the_result"), [(1 + 3e-7, True), (1.001, False)])
def test_a_finished_run_knows_its_unmarked_result_up_to_rounding(factor, is_the_result, tmp_path):
    x = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
    sae = ca.fit_sae(x, k=2, steps=3, out=tmp_path)
    sae.encoder.mul_(factor)
    sae.save(tmp_path, overwrite=True)  # which records no run
    if is_the_result:
        assert ca.fit_sae(x, k=2, steps=3, out=tmp_path).atoms.equal(sae.atoms)
    else:
        with pytest.raises(ca.InputError, match="would replace"):
            ca.fit_sae(x, k=2, steps=3, out=tmp_path)
    assert ca.load(tmp_path).encoder.equal(sae.encoder)

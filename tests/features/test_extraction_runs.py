"""Long extractions: killed, out of room, raced by a second writer, and shared by two processes."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import centroid_affinity as ca

N = 100  # with batches of two, that is seven shards of up to sixteen


def run(out, on_batch=lambda x: None, **options):
    """One fixed extraction, whose first input column is the sample's number."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 4))
        x = torch.rand(N, 5, 4)
    x[:, :, 0] = torch.arange(N)[:, None]
    model.register_forward_pre_hook(lambda module, args: on_batch(args[0][:, 0, 0].long().tolist()))

    def jitter(sample):
        return sample + 0.1 * torch.rand(5, 4)

    options = {"tokens": "all", "tokens_per_sample": 3, "batch_size": 2, **options}
    return ca.extract(model, x, transform=jitter, device="cpu", out=out, **options)


def contents(folder):
    return {p.name: p.read_bytes() for p in Path(folder).iterdir() if p.name != ".lock"}


def beyond_the_pilot(seen):
    return [sample for sample in seen if sample > 1]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return contents(run(tmp_path_factory.mktemp("unbroken")).folder)


def test_a_killed_run_resumes(tmp_path, unbroken):
    killed = subprocess.run([sys.executable, __file__, "die", tmp_path], timeout=300)
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(ca.NotFoundError):
        ca.load(tmp_path)
    seen = []
    run(tmp_path, seen.extend)
    assert beyond_the_pilot(seen) == list(range(48, N))
    assert contents(tmp_path) == unbroken


@pytest.mark.parametrize("room", [0, 3, 8])  # for the plan, some shards, or all but the manifest
def test_a_full_disk_resumes(tmp_path, monkeypatch, unbroken, room):
    files = iter(range(room))

    def fsync(descriptor):
        if next(files, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(ca.InputError, match=r"No space left.*run again"):
            run(tmp_path)
    seen = []
    run(tmp_path, seen.extend)
    assert beyond_the_pilot(seen) == list(range(max(2, 16 * (room - 1)), N))
    assert contents(tmp_path) == unbroken


def stop_at_50(samples):
    if 50 in samples:
        raise KeyboardInterrupt


def test_another_request_does_not_inherit_a_broken_runs_shards(tmp_path, unbroken):
    run(tmp_path, seed=1)
    before = ca.load(tmp_path)["centroids"].tensor()
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, stop_at_50, seed=2, overwrite=True)
    assert torch.equal(ca.load(tmp_path)["centroids"].tensor(), before)
    run(tmp_path, overwrite=True)
    assert contents(tmp_path) == unbroken


def test_a_trial_does_not_throw_an_interrupted_run_away(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, stop_at_50)
    before = contents(tmp_path)
    for other in ({"seed": 1}, {"spaces": "inputs"}):
        with pytest.raises(ca.InputError, match=r"unfinished extraction.*overwrite=True"):
            run(tmp_path, **other)
    assert contents(tmp_path) == before


def test_gaining_a_space_survives_an_interruption(tmp_path):
    first = run(tmp_path, spaces="activations")["activations"].tensor()
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, stop_at_50, spaces="centroids")
    assert torch.equal(ca.load(tmp_path)["activations"].tensor(), first)
    seen = []
    run(tmp_path, seen.extend, spaces="centroids")
    assert beyond_the_pilot(seen) == list(range(48, N))
    both, at_once = ca.load(tmp_path), run(None)
    for space in ("activations", "centroids"):
        assert torch.equal(both[space].tensor(), at_once[space].tensor())
        assert torch.equal(both[space].position, at_once[space].position)


def test_a_run_resumes_with_another_batch_size(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, stop_at_50)
    seen = []
    resumed = run(tmp_path, seen.extend, batch_size=5)["centroids"]
    assert beyond_the_pilot(seen) == list(range(48, N))
    torch.testing.assert_close(resumed.tensor(), run(None)["centroids"].tensor())


@pytest.mark.parametrize("damage", [Path.unlink, lambda p: p.write_bytes(p.read_bytes()[:-4])])
def test_a_damaged_shard_is_named_and_extracted_again(tmp_path, unbroken, damage):
    shard = sorted(run(tmp_path).folder.glob("shard*"))[2]
    damage(shard)
    with pytest.raises(ca.FormatError, match=shard.name):
        ca.load(tmp_path)
    seen = []
    run(tmp_path, seen.extend)
    assert beyond_the_pilot(seen) == list(range(32, 48))
    assert contents(tmp_path) == unbroken


def test_a_second_writer_is_refused(tmp_path, unbroken):
    refusals = []

    def intrude(samples):
        if 50 in samples:
            with pytest.raises(ca.InputError, match="Another run") as refusal:
                run(tmp_path, seed=1, overwrite=True)
            refusals.append(refusal)

    run(tmp_path, intrude)
    assert len(refusals) == 1 and contents(tmp_path) == unbroken


def test_what_cannot_fit_is_refused_at_once(tmp_path, monkeypatch):
    needed, usage, seen = N * 3 * 2 * (4 * 4 + 16), shutil.disk_usage(tmp_path), []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=needed - 1))
    with pytest.raises(ca.InputError, match=r"need about .* GB.*tokens_per_sample"):
        run(tmp_path, seen.extend)
    assert not beyond_the_pilot(seen)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=needed))
    assert len(run(tmp_path)["centroids"]) == 3 * N


def test_two_processes_share_the_work_and_write_the_same_store(tmp_path, unbroken):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([*launch, __file__, "share", tmp_path], check=True, timeout=300, env=loopback)
    assert contents(tmp_path / "store") == unbroken
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    assert sorted(ranks[0]["seen"] + ranks[1]["seen"]) == list(range(2, N))
    for rank in ranks:
        assert len(rank["seen"]) > N / 3
        assert torch.equal(rank["rows"], ca.load(tmp_path / "store")["centroids"].tensor())


def die(out):
    run(out, lambda samples: os.kill(os.getpid(), signal.SIGKILL) if 50 in samples else None)


def share(out):
    rank, seen = int(os.environ["RANK"]), []
    with pytest.raises(ca.InputError, match="different models, data or settings"):
        run(out / "store", seed=rank)
    rows = run(out / "store", seen.extend)["centroids"].tensor()
    torch.save({"seen": beyond_the_pilot(seen), "rows": rows}, out / f"{rank}.pt")


if __name__ == "__main__":
    {"die": die, "share": share}[sys.argv[1]](Path(sys.argv[2]))

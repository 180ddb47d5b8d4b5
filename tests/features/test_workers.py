"""Batches are prepared ahead of the model, once, and the same whoever prepares them."""

import multiprocessing
import multiprocessing.queues
import os
import random
import shutil
import sys

import numpy as np
import PIL.Image
import psutil
import pytest
import torch
from threadpoolctl import threadpool_limits
from torch import nn
from torchvision.transforms.functional import to_tensor

import centroid_affinity as ca
from centroid_affinity.features import extraction
from centroid_affinity.features.tokens import TokenChoice

forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has workers")
X = torch.arange(200.0)[:, None] * torch.ones(3)


def rows(transform, data=X, **options):
    asked = {"spaces": "activations", "transform": transform, "batch_size": 4, "device": "cpu"}
    return ca.extract(nn.Identity(), data, **asked | options)["activations"].tensor()


def process_of(x):
    return x.new_tensor([os.getpid()])


def test_random_draws_are_the_same_for_any_workers_and_leave_the_generators_alone():
    def noisy(x):
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()])

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before, alone = states(), rows(noisy, workers=0)
    assert all(len(column.unique()) == len(X) for column in alone.T)
    assert rows(noisy, workers=1).equal(alone) and rows(noisy, workers=2, batch_size=7).equal(alone)
    assert states() == before and not rows(noisy, seed=1).equal(alone)


def test_a_transform_with_its_own_generator_is_not_copied_into_workers():
    def own():
        draw = np.random.default_rng(0)
        return lambda x: torch.tensor([draw.random()])

    found = rows(own(), workers=2)
    assert len(found.unique()) == len(X) and found.equal(rows(own(), workers=0))


@forks
def test_files_get_workers_by_default_for_a_closure_too(tmp_path, monkeypatch):
    for n in range(256):
        PIL.Image.new("RGB", (2, 2), (n, 0, 0)).save(tmp_path / f"{n:03}.png")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    found = rows(lambda image: process_of(to_tensor(image)), tmp_path)
    assert len(found.unique()) == 1 and found[0] != os.getpid()
    assert (rows(process_of, torch.arange(256.0)[:, None]) == os.getpid()).all()


@forks
def test_workers_stay_within_shared_memory(monkeypatch):
    assert len(rows(process_of, workers=2).unique()) == 2
    usage = shutil.disk_usage
    monkeypatch.setattr(
        shutil, "disk_usage", lambda p: usage(p)._replace(free=8) if p == "/dev/shm" else usage(p)
    )
    assert (rows(process_of, workers=2) == os.getpid()).all()


@forks
def test_an_error_in_a_worker_comes_as_it_is_and_ends_the_workers():
    with pytest.raises(ca.InputTypeError, match=r"^transform must return a tensor, not str\.$"):
        rows(lambda x: "no" if x[0] == 150 else x, workers=2)
    assert not multiprocessing.active_children()


def test_a_store_costs_one_pass_of_the_transform_to_write_to_resume_or_to_reuse(tmp_path):
    seen = []

    def counted(x):
        seen.append(int(x[0]))
        return x

    def interrupted(x):
        if x[0] == 150:
            raise KeyboardInterrupt
        return x

    with pytest.raises(KeyboardInterrupt):
        rows(interrupted, out=tmp_path / "resumed")
    for out in ("new", "new", "resumed"):
        seen.clear()
        assert rows(counted, out=tmp_path / out).equal(X)
        assert set(seen) == set(range(200)) and len(seen) < 200 + 40  # a few go into the checks


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_that_changes_one_sample_never_gets_the_old_rows(tmp_path, workers):
    def changed(x):
        return -x if x[0] == 101 else x

    expected = torch.stack([changed(x) for x in X])
    rows(torch.clone, out=tmp_path / "out")
    with pytest.raises(ca.InputError, match="other content or preprocessing"):
        rows(changed, out=tmp_path / "out", workers=workers)
    assert rows(changed, out=tmp_path / "out", workers=workers, overwrite=True).equal(expected)
    assert ca.load(tmp_path / "out")["activations"].tensor().equal(expected)
    for transform, truth in [(torch.clone, X), (changed, expected), (torch.clone, X)]:
        request = extraction.Request(None, "activations", TokenChoice(), transform=transform)
        job = extraction.Extraction(nn.Identity(), X, request, "cpu", workers)
        assert job.run(tmp_path / "cache")["activations"].tensor().equal(truth)


def test_an_interrupted_run_is_not_finished_with_another_transform(tmp_path):
    def first(x):
        if x[0] == 150:
            raise KeyboardInterrupt
        return -x if x[0] == 101 else x

    with pytest.raises(KeyboardInterrupt):
        rows(first, out=tmp_path)
    with pytest.raises(ca.InputError, match="unfinished extraction of samples with other"):
        rows(torch.clone, out=tmp_path)
    assert rows(torch.clone, out=tmp_path, overwrite=True).equal(X)


def test_a_store_with_all_its_inputs_in_the_key_is_reused_and_grows(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(extraction, "has_input_hashes", lambda folder: False)
        rows(torch.neg, out=tmp_path)
    shards = set(tmp_path.glob("shard*"))
    assert rows(torch.neg, out=tmp_path).equal(-X) and set(tmp_path.glob("shard*")) == shards
    assert rows(torch.neg, out=tmp_path, spaces=["activations", "inputs"]).equal(-X)
    with pytest.raises(ca.InputError, match="other content or preprocessing"):
        rows(lambda x: x if x[0] == 101 else -x, out=tmp_path)


def test_a_sum_in_a_transform_is_rounded_alike_for_any_workers_and_threads(tmp_path):
    noise = torch.randn(200_000, generator=torch.Generator().manual_seed(0))

    def summed(x):
        return (noise + x[0]).sum()[None]

    def on_threads(n, **options):
        with threadpool_limits(n, "openmp"):
            return rows(summed, X[:24], **options)

    first = on_threads(1, workers=1, out=tmp_path)
    assert on_threads(2, workers=0).equal(first)
    assert on_threads(2, workers=0, out=tmp_path).equal(first)


@forks
def test_a_batch_that_cannot_leave_its_worker_is_made_again(monkeypatch):
    def no_socket(descriptor):  # as when the temporary folder has a long name
        raise OSError("AF_UNIX path too long")

    monkeypatch.setattr("multiprocessing.reduction.DupFd", no_socket)
    assert (rows(process_of, X[:12], workers=1) == os.getpid()).all()


@forks
def test_batches_that_wait_for_their_shard_hold_no_files_open(tmp_path):
    model, counts = nn.Identity(), []
    model.register_forward_hook(lambda *_: counts.append(psutil.Process().num_fds()))
    how = {"transform": torch.neg, "batch_size": 1, "workers": 1, "device": "cpu"}
    ca.extract(model, X[:24], spaces="activations", out=tmp_path, **how)
    assert max(counts[-16:]) - min(counts[-16:]) <= 2  # two shards of eight batches


@forks
def test_an_interrupt_whose_traceback_is_kept_ends_the_workers(monkeypatch):
    main, get = os.getpid(), multiprocessing.queues.Queue.get

    def interrupted(queue, **how):
        if os.getpid() == main:
            raise KeyboardInterrupt
        return get(queue, **how)

    monkeypatch.setattr(multiprocessing.queues.Queue, "get", interrupted)
    with pytest.raises(KeyboardInterrupt) as kept:
        rows(torch.clone, workers=1)
    assert kept.tb and not multiprocessing.active_children()

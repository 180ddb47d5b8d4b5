"""Limits on open files and memory, devices that are not supported, and processes that are apart."""

import gc
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core import devices
from centroid_affinity.core.files import map_tensors, write_tensors

CPU, X = torch.device("cpu"), torch.arange(400.0).view(100, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="counts what /proc lists")
def test_open_shards_hold_no_file_and_their_memory_is_given_back(tmp_path):
    def mapped():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    names = [write_tensors(tmp_path, f"{n}", {"rows": X + n}) for n in range(300)]
    gc.collect()
    before = psutil.Process().num_fds()
    shards = [map_tensors(tmp_path / name)["rows"][1:] for name in names]
    gc.collect()
    assert psutil.Process().num_fds() <= before and mapped() == 300
    (tmp_path / names[0]).unlink()
    assert all(shards[n].equal(X[1:] + n) for n in range(300))
    del shards
    gc.collect()
    assert mapped() == 0


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": "1000"}, 1000),
        ("0::/job/step", {"job/memory.max": "2000", "job/step/memory.max": "max"}, 2000),
        ("5:cpu:/a\n4:memory:/docker/a:b", {"memory/memory.limit_in_bytes": "3000"}, 3000),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        ("0::/mine", {"other/memory.max": "5"}, None),
        (None, {}, None),
    ],
)
def test_a_containers_limit_is_the_memory(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert devices.memory_of(CPU, tmp_path) == (limit or psutil.virtual_memory().total)


def test_training_is_refused_at_a_containers_limit(monkeypatch):
    monkeypatch.setattr(devices, "_group_limits", lambda system: [10**8])
    with pytest.raises(ca.InputError, match=r"cpu has 0\.1 GB"):
        ca.fit_sae(X, n_atoms=10**7, steps=1, device="cpu")


class OnApple(nn.Parameter):
    """A weight that says that it is on Apple's GPU, until it is moved."""

    device = torch.device("mps")


class AppleLinear(nn.Linear):
    def __init__(self):
        super().__init__(4, 2, bias=False)
        self.weight = OnApple(X[:2].clone())

    def to(self, device):
        self.weight = nn.Parameter(self.weight.data)
        return super().to(device)


def test_a_model_on_another_device_runs_as_a_copy_or_is_refused():
    model = AppleLinear()
    found = ca.extract(model, X, spaces="activations", device="cpu")["activations"]
    assert found.tensor().equal(X @ X[:2].T) and model.weight.device.type == "mps"
    with pytest.raises(ca.InputError, match=r"'mps'.*not supported.*model\.cpu\(\)"):
        ca.centroids(model, X)
    with pytest.raises(ca.InputError, match=r"'mps' is not supported.*device='cpu'"):
        ca.extract(model, X, device="mps")
    for call in (ca.extract, ca.centroids):
        with pytest.raises(ca.InputError, match=r"meta.*Load"):
            call(nn.Linear(4, 2, device="meta"), X)


def test_under_torchrun_a_slow_process_is_waited_for_and_a_folder_must_be_shared(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([*launch, __file__, tmp_path], check=True, timeout=300, env=loopback)
    assert ca.load(tmp_path / "shared")["activations"].tensor().equal(X)
    assert [path.name for path in (tmp_path / "0" / "own").iterdir()] in ([], [".lock"])


def in_each_process(folder):
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), nn.Identity()
    (folder / str(rank)).mkdir()
    os.chdir(folder / str(rank))  # as on two machines, one name means two folders
    for job in (lambda: ca.extract(model, X, out="own"), lambda: ca.fit_sae(X, steps=2, out="own")):
        with pytest.raises(ca.InputError, match=r"Process 1 does not see.*all share"):
            job()

    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
    model.register_forward_pre_hook(lambda _, args: time.sleep(2 * rank * (X[12, 0] in args[0])))
    ca.extract(model, X, spaces="activations", batch_size=1, out=folder / "shared")
    dist.destroy_process_group()


if __name__ == "__main__":
    in_each_process(Path(sys.argv[1]))

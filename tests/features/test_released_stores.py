"""A store of the first release is reused where its rows hold, and else refused for the true cause.

The release wrote the folders in `released`, by `extract(*CASES[name](), spaces="activations")`.
"""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import centroid_affinity as ca

STORED = Path(__file__).parent / "released"
X, Y = (torch.arange(48.0).view(16, 3) - 20) / 8, torch.arange(16) % 2


def net():
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Tanh())
    model[0].weight.data = torch.tensor([[1, -2, 0.5], [0.25, 1, 2]])
    return model


def split(x=X, y=Y, at=10):
    return {"train": (x[:at], y[:at]), "test": (x[at:], y[at:])}


def with_copy(place):
    return X.index_copy(0, torch.tensor([place]), X[:1])


class Files(list):
    """Names its samples by their files, as an `ImageFolder` does."""

    def __init__(self, name, x, y):
        super().__init__(zip(x, y, strict=True))
        self.root = f"/photos/{name}"
        self.imgs = [(f"{self.root}/{label}/{n}.png", label) for n, label in enumerate(y.tolist())]


SAME = {
    "plain": lambda: (net(), split(), "0"),
    "copies-in-training": lambda: (net(), split(with_copy(2)), "0"),
    "labels-with-gaps": lambda: (net(), split(y=1 + 2 * Y), "0"),
    "files": lambda: (net(), {name: Files(name, *part) for name, part in split().items()}, "0"),
    "float64": lambda: (net().double(), split(X.double()), "0"),
    "wrapped": lambda: (nn.DataParallel(net()), split(), "module.0"),
}
CASES = SAME | {
    "drawn": lambda: (net(), (X, Y), "0"),
    "held-out-copy": lambda: (net(), split(with_copy(12)), "0"),
}


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.iterdir()}


@pytest.mark.parametrize("name", SAME)
def test_the_same_call_reuses_it_and_it_gains_spaces(name, tmp_path):
    out, given = shutil.copytree(STORED / name, tmp_path / name), SAME[name]()
    before, fresh = files_in(out), ca.extract(*given, spaces=["activations", "inputs"])
    reused = ca.extract(*given, spaces="activations", out=out)
    assert files_in(out) == before
    ca.extract(*given, spaces="inputs", out=out)
    grown = ca.load(out)
    assert grown.spaces == fresh.spaces
    for found in reused, grown, ca.extract(*given, spaces=fresh.spaces, out=out):
        assert found.samples.equals(fresh.samples) and found.classes == fresh.classes
        for space in found.spaces:
            torch.testing.assert_close(found[space].tensor(), fresh[space].tensor())


@pytest.mark.filterwarnings("ignore:.*copies of training")
@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("drawn", (X, Y), "another split.*drawn split"),
        ("held-out-copy", split(with_copy(12)), r"held-out copies of training samples \(1\)"),
        ("plain", split(y=1 - Y), "other labels"),
        ("plain", split(at=12), "2 of the 16 samples change sides"),
        ("plain", split(X[:15], Y[:15]), "16 samples, not 15"),
        ("plain", split(X.index_fill(0, torch.tensor([9]), 7)), "other samples"),
    ],
)
def test_a_true_difference_is_named(name, data, cause, tmp_path):
    out = shutil.copytree(STORED / name, tmp_path / name)
    before = files_in(out)
    with pytest.raises(ca.InputError, match=cause):
        ca.extract(net(), data, "0", spaces="activations", out=out)
    assert files_in(out) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": split(X + 1)}, "other content"),
        ({"data": split(y=1 - Y)}, "other labels"),
        ({"model": net().append(nn.ReLU())}, "other layers"),
        ({"direction": torch.ones(2)}, "another direction"),
    ],
)
def test_and_so_it_is_for_a_new_store(change, cause, tmp_path):
    call = {"model": net(), "data": split(), "component": "0", "out": tmp_path}
    ca.extract(**call)
    with pytest.raises(ca.InputError, match=cause):
        ca.extract(**call | change)

"""Reading MNIST's files, and the report on them."""

import gzip
import struct

import pandas as pd
import pytest
import torch
import torchvision

import centroid_affinity as ca
from centroid_affinity.core.devices import generator

NAMES = [f"{s}-{k}-ubyte" for s in ("train", "t10k") for k in ("images-idx3", "labels-idx1")]
PIXELS = torch.randint(256, (20, 28, 28), generator=generator(0), dtype=torch.uint8)
LABELS = torch.arange(20, dtype=torch.uint8) % 10


def idx(values):
    header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
    return header + values.numpy().tobytes()


def write(folder, rename=str, pack=bytes):
    for name, values in zip(NAMES, [PIXELS, LABELS, PIXELS[:5], LABELS[:5]], strict=True):
        path = folder / rename(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx(values)))


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),  # a browser unpacked it and kept the name
        ("raw/{}".format, bytes),
        ("{0}/{0}".format, bytes),
        (lambda name: name.replace("-idx", ".idx"), bytes),
    ],
)
def test_layouts(tmp_path, rename, pack):
    write(tmp_path, rename, pack)
    data = ca.mnist(tmp_path)
    assert torch.equal(data["train"].tensors[0][:, 0], PIXELS / 255)
    assert data["test"].tensors[1].tolist() == [0, 1, 2, 3, 4]


def test_agrees_with_torchvision(tmp_path):
    write(tmp_path / "MNIST/raw")
    theirs = torchvision.datasets.MNIST(tmp_path, transform=torchvision.transforms.ToTensor())
    image, label = ca.mnist(tmp_path)["train"][7]
    assert torch.equal(image, theirs[7][0]) and label == theirs[7][1]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        idx(PIXELS)[:-1],
        gzip.compress(idx(PIXELS))[:-9],
        idx(LABELS),
        idx(PIXELS[:3]),
        b"<html>",
    ],
    ids=["empty", "short", "short gzip", "labels", "another copy", "a web page"],
)
def test_a_damaged_file_is_named(tmp_path, content):
    write(tmp_path)
    (tmp_path / NAMES[0]).write_bytes(content)
    with pytest.raises(ca.FormatError, match=NAMES[0]):
        ca.mnist(tmp_path)


def test_downloads_only_when_asked_and_only_once(tmp_path, monkeypatch):
    calls = []

    def fetch(root, download):
        calls.append(download)
        write(root / "MNIST/raw")

    monkeypatch.setattr(torchvision.datasets, "MNIST", fetch)
    with pytest.raises(ca.NotFoundError, match="set download"):
        ca.mnist(tmp_path / "new")
    for _ in range(2):
        assert len(ca.mnist(tmp_path / "new", download=True)["train"]) == 20
    assert calls == [True]


def test_a_failed_download_says_what_to_do(tmp_path, monkeypatch):
    def fail(root, download):
        raise RuntimeError("No route.")

    monkeypatch.setattr(torchvision.datasets, "MNIST", fail)
    with pytest.raises(ca.NotFoundError, match=r"No route\. Put its four files"):
        ca.mnist(tmp_path, download=True)


def test_the_official_test_set(data_folder):
    images, labels = ca.mnist(data_folder / "mnist")["test"].tensors
    assert images.shape == (10_000, 1, 28, 28) and labels[:5].tolist() == [7, 2, 1, 0, 4]


def test_walks_match_a_direct_computation():
    data = ca.digits()
    result = ca.experiments.mnist(data, pairs=2, seeds=1, stops=3, n=12, steps=30, seed=4)
    soft = ca.soften(ca.mnist_network(data, steps=30, seed=4))
    middle = result.examples["4 to 9"].mean(0)
    cloud = ca.centroids(soft, ca.ball(middle, 0.4, 12, seed=4), "features").flatten(1)
    row = result.paths.query("classes == '4 to 9' and pair == 0 and space == 'centroids'").iloc[1]
    assert row.dimension == pytest.approx(float(ca.effective_dimension(cloud)), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"similar": (3, 6)}, "different pairs"),
        ({"distinct": (3, 3)}, "different pairs"),
        ({"distinct": (3, 11)}, "class 11"),
        ({"pairs": 1}, "pairs"),
        ({"pairs": 500}, "Lower pairs"),
        ({"radius": 0}, "radius"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ca.InputError, match=message):
        ca.experiments.mnist(ca.digits(), **options)


def test_the_report_runs_on_a_folder(tmp_path):
    write(tmp_path / "digits")
    sizes = {"pairs": 2, "seeds": 2, "stops": 3, "n": 4, "steps": 3}
    page = ca.run_report("mnist", tmp_path, {"data": tmp_path / "digits", **sizes}).read_text(
        "utf-8"
    )
    assert "Between two digits of MNIST" in page and page.count("<img") == 1
    assert len(pd.read_csv(tmp_path / "walks.csv")) == 2 * 2 * 2 * 2

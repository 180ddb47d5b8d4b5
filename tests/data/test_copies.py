"""Copies are found whatever a dataset does to its samples."""

import random
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ColorJitter, Compose, ToTensor

import centroid_affinity as ca
from centroid_affinity.data.sources import open_data

pytestmark = pytest.mark.filterwarnings("error::centroid_affinity.CentroidAffinityWarning")
JITTER = Compose([ColorJitter(0.1), ToTensor()])
POINTS = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))


class Computed:
    def __init__(self, make, size=24):
        self.make, self.size = make, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


class Transformed(Computed):
    def __init__(self, items, transform):
        self.items, self.size, self.transform = items, len(items), transform

    def __getitem__(self, index):
        return self.transform(self.items[index])


class OwnNoise(ImageFolder):
    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return ToTensor()(x) + np.random.default_rng().normal(), label


@pytest.mark.parametrize("dataset", [lambda root: ImageFolder(root, JITTER), OwnNoise])
@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(d, range(7)) + Subset(d, range(7, 32))]
)
def test_augmented_files_stay_on_one_side(save_images, dataset, wrap):
    root = save_images(*(f"{c}/{n}a.png" for c in "xy" for n in range(8)))
    for path in list(root.glob("*/*.png")):
        shutil.copy(path, path.with_name(path.name.replace("a", "b")))
    samples = open_data(wrap(dataset(root))).samples
    assert samples.groups == [n // 2 for n in range(32)]
    assert samples.splits[::2] == samples.splits[1::2] and samples.splits.count("test") == 8


def test_a_plain_copy_of_an_augmented_sample_is_left_out(save_images):
    root = save_images("train/a/1.png", "train/a/2.png", "test/a/3.png")
    shutil.copy(root / "train/a/1.png", root / "test/a/0.png")
    files = ImageFolder(root / "train", JITTER), ImageFolder(root / "test", ToTensor())
    noisy = Transformed(POINTS[:2], lambda x: x + torch.rand(5))
    for train, test in (files, (noisy, Transformed(POINTS[[0, 2]], torch.clone))):
        with pytest.warns(ca.CentroidAffinityWarning, match="1 held-out samples are copies"):
            assert open_data({"train": train, "test": test}).left_out in [
                ("test/a/0.png",),
                ("test/0",),
            ]


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.random, random.random])
def test_copies_are_augmented_alike_and_the_generators_are_left_alone(draw):
    before = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    samples = open_data(Computed(lambda n: POINTS[n // 2] + draw())).samples
    assert samples.groups == [n // 2 for n in range(24)]
    after = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    assert before == after


def test_samples_that_are_made_at_random_are_no_copies():
    made = Computed(lambda n: (torch.randn(5) + n % 2, n % 2))
    for dataset in (made, Transformed(made, lambda item: item)):
        samples = open_data({"train": dataset, "test": dataset}).samples
        assert (len(samples), samples.groups) == (48, None)


def test_a_transform_that_loads_makes_no_copies():
    train, test = (Transformed(range(6), part.__getitem__) for part in POINTS.split(6))
    assert len(open_data({"train": train, "test": test}).samples) == 12

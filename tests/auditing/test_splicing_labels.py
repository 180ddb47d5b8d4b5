"""A model's outputs are matched to the classes, however those are numbered."""

import PIL.Image
import pytest
import torch
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import centroid_affinity as ca
from centroid_affinity.core.devices import generator

ROWS = torch.randn(60, 12, generator=generator(0))


def spliced(outputs, data, **options):
    """The scores of a model whose output `n` is its input `outputs[n]`."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, len(outputs), bias=False))
    model[1].weight.data = torch.eye(12)[outputs]
    pca = ca.fit_dictionary(ROWS, "pca", n_atoms=24)
    return ca.spliced_accuracy(model, data, pca, "0", **options)


@pytest.mark.parametrize("readout", ["auto", "logits"])
@pytest.mark.parametrize(
    ("numbers", "outputs", "accuracy"),
    [
        ([0, 2, 4], [0, 1, 2, 3, 4], 1),
        ([0, 2, 4], [4, 0, 1, 2, 3], 0),
        ([0, 2, 4], [0, 2, 4], 1),
        ([1, 2, 3, 4], [0, 1, 2, 3, 4], 1),
        ([1, 2, 3, 4], [1, 2, 3, 4], 1),
    ],
)
def test_labels_with_gaps_are_read_by_the_models_own_head(numbers, outputs, accuracy, readout):
    y = torch.tensor(numbers).repeat(60)[:60]
    found = spliced(outputs, (torch.eye(12)[y] + 0.05 * ROWS, y), readout=readout)
    assert (found.readout, found.original, found.spliced) == ("logits", accuracy, accuracy)


def test_labels_with_gaps_are_read_by_a_probe():
    y = torch.tensor([1, 2, 5]).repeat(20)
    found = spliced([*range(12)], (torch.eye(12)[y] + 0.05 * ROWS, y))
    assert (found.readout, found.original) == ("probe", 1)


def test_numbered_folders_take_the_order_that_the_model_was_trained_in(tmp_path):
    for number in range(12):
        (tmp_path / str(number)).mkdir()
        for shade in range(4):
            image = PIL.Image.new("L", (12, 1), shade)
            image.putpixel((number, 0), 255)
            image.save(tmp_path / f"{number}/{shade}.png")
    options = {"transform": lambda image: to_tensor(image)[0, 0]}
    for outputs in ([*range(12)], [*map(int, ImageFolder(tmp_path).classes)]):
        assert spliced(outputs, tmp_path, **options).original == 1
    with pytest.raises(ca.InputError, match="does not settle it"):
        spliced([*range(1, 12), 0], tmp_path, **options)

"""A fine-tuned ResNet, from the call to the folder that a report takes."""

import pytest
import timm
import torch

import centroid_affinity as ca
from centroid_affinity.core.devices import seeded


@pytest.fixture(scope="module")
def resnet():
    with seeded(0):
        return timm.create_model("test_resnet", in_chans=1)


def weights(model):
    return torch.cat([value.flatten().float() for value in model.state_dict().values()])


def test_its_own_classifier_learns_labels_that_skip_numbers(resnet):
    data = {name: (part.tensors[0], part.tensors[1] * 7 + 3) for name, part in ca.digits().items()}
    before, state = weights(resnet), torch.get_rng_state()
    with torch.no_grad():
        tuned = ca.experiments.fine_tune(resnet, data, stages=4)
    x, y = data["test"]
    assert (tuned(x).argmax(1) * 7 + 3 == y).float().mean() > 0.8
    assert torch.equal(weights(resnet), before) and torch.equal(torch.get_rng_state(), state)


def test_held_out_labels_have_no_say(resnet):
    data = {name: (p.tensors[0][:100], p.tensors[1][:100]) for name, p in ca.digits().items()}
    other = data | {"test": (data["test"][0], data["test"][1].flip(0))}
    first, second, reseeded = (
        weights(ca.experiments.fine_tune(resnet, each, epochs=1, seed=seed))
        for each, seed in ((data, 0), (other, 0), (data, 1))
    )
    assert torch.equal(first, second) and not torch.equal(first, reseeded)


def test_the_cache_serves_only_the_same_call(resnet, tmp_path, monkeypatch):
    x, y = (part[:100] for part in ca.digits()["train"].tensors)

    def tuned(*data, epochs=1):
        return weights(ca.experiments.fine_tune(resnet, data, epochs=epochs, cache=tmp_path))

    first = tuned(x.double(), y)
    others = tuned(x.double(), y, epochs=2), tuned(x.double(), 9 - y), tuned(x[:90], y[:90])
    assert not any(torch.equal(first, other) for other in others)
    monkeypatch.setattr("centroid_affinity.experiments.fine_tuning._train", None)
    assert torch.equal(tuned(x.double(), y), first)


def test_the_saved_folder_gives_the_same_rows(photos, tmp_path):
    tuned = ca.experiments.fine_tune(timm.create_model("test_resnet"), photos, epochs=1)
    timm.models.save_for_hf(tuned, tmp_path, safe_serialization=True)
    ours, loaded = (ca.extract(m, photos, spaces="embedding") for m in (tuned, tmp_path))
    assert torch.equal(ours["embedding"].tensor(), loaded["embedding"].tensor())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stages": 5}, "four stages"),
        ({"epochs": 0}, "epochs"),
        ({"model": torch.nn.Flatten()}, "not a timm ResNet"),
        ({"data": torch.rand(20, 1, 8, 8)}, "two classes"),
    ],
)
def test_refusals(resnet, change, message):
    with pytest.raises(ca.InputError, match=message):
        ca.experiments.fine_tune(**{"model": resnet, "data": ca.digits(), **change})

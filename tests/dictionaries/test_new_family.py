"""A family that a user writes from the docs trains, saves and loads like one of ours."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import generator, seeded
from centroid_affinity.dictionaries.autoencoder import Batch, LinearEncoder, TopK
from centroid_affinity.dictionaries.families import FAMILIES

X = torch.randn(300, 6, generator=generator(0))


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/autoencoders.md").read_text("utf-8")
    example = re.search(r"## Add an SAE family.*?```python\n(.*?)```", page, re.S)[1]
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    sae, again, test = names["sae"], names["again"], names["test"]
    assert type(again) is names["GroupMax"] and torch.equal(again.encode(test), sae.encode(test))
    assert (sae.encode(test).view(-1, 4, 16) > 0).sum(2).max() == 1
    untrained = ca.fit_sae(names["train"], names["GroupMax"], n_atoms=64, k=4, steps=0)
    before, after = (ca.evaluate(one, test).explained_variance for one in (untrained, sae))
    assert after > max(0.6, before + 0.2)


class Shrunk(LinearEncoder):
    format_name = "example/shrunk"

    def __init__(self, width, n_atoms, k, strength=2.0, **settings):
        super().__init__(width, n_atoms, k, strength=strength, **settings)
        self.gain = nn.Parameter(torch.ones(()))

    def activation(self, pre_acts):
        return (self.gain * pre_acts - 1).relu()

    def penalty(self, codes):
        return self.settings["strength"] * codes.sum()


def test_parameters_settings_and_penalties_of_its_own(tmp_path):
    sae = ca.fit_sae(X, Shrunk, n_atoms=64, steps=60, out=tmp_path)
    for again in (ca.load(tmp_path), ca.fit_sae(X, Shrunk, n_atoms=64, steps=60, out=tmp_path)):
        assert again.gain != 1 and torch.equal(again(X), sae(X))
    z = sae.standardise(X)
    expected = (sae.standardise(sae(X)) - z).square().sum() + 2 * sae.encode(X).sum() / sae.scale
    assert torch.isclose(sae.loss(Batch(z, z, len(z)))[0], expected, rtol=1e-4)


@pytest.mark.parametrize("parent", [f for f in FAMILIES.values() if issubclass(f, LinearEncoder)])
def test_a_changed_rule_is_the_one_that_is_trained(parent):
    class Halved(parent):
        def activation(self, pre_acts):
            return super().activation(pre_acts) / 2

    sae = ca.fit_sae(X, Halved, steps=5)
    z, codes = sae.standardise(X), sae.encode(X) / sae.scale
    expected = (sae.standardise(sae(X)) - z).square().sum() + sae.penalty(codes)
    assert torch.isclose(sae.loss(Batch(z, z, len(z)))[0], expected, rtol=1e-4)


def test_a_subclass_is_not_saved_or_exported_as_its_parent(tmp_path):
    class Unnamed(TopK):
        pass

    with seeded(0):
        sae = Unnamed(6, 12, 2)
    for call in (lambda: sae.save(tmp_path), lambda: ca.fit_sae(X, Unnamed, out=tmp_path)):
        with pytest.raises(ca.InputError, match="Unnamed cannot be saved"):
            call()
    with pytest.raises(ca.InputError, match="how a 'Unnamed' dictionary encodes"):
        ca.export_dictionary(sae, tmp_path)
    with pytest.raises(ca.InputError, match="Define 'activation'"):
        ca.fit_sae(X, LinearEncoder)
    assert not list(tmp_path.iterdir())

"""The plain recipe against a loop of plain PyTorch, and each ingredient on its own."""

from dataclasses import asdict, replace
from itertools import islice

import pytest
import torch
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import seeded
from centroid_affinity.core.rows import shuffled
from centroid_affinity.data.digits import digits
from centroid_affinity.dictionaries import training
from centroid_affinity.dictionaries.families import FAMILIES
from centroid_affinity.dictionaries.recipes import RECIPES, Recipe

TRAIN, TEST = (part.tensors[0].flatten(1) for part in digits().values())


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.write = nn.Linear(64, 96), nn.Linear(96, 64)

    def codes(self, x):
        hidden = self.read(x).relu()
        return hidden * (hidden >= hidden.topk(5).values[:, -1:])

    def forward(self, x):
        return self.write(self.codes(x))


# With small rows, Adam's epsilon makes the scale of the loss matter.
@pytest.mark.parametrize("scale", [1, 1e-3])
def test_the_plain_recipe_is_plain_pytorch_step_for_step(scale, monkeypatch):
    x, losses, step = scale * TRAIN[:600], [], training.Trainer.step
    monkeypatch.setattr(training.Trainer, "step", lambda *given: losses.append(step(*given)))
    sae = ca.fit_sae(x, n_atoms=96, k=5, recipe="plain", seed=3, device="cpu")

    with seeded(3):
        model = TwoLayers()
    untrained = ca.fit_sae(x, n_atoms=96, k=5, recipe="plain", seed=3, steps=0)
    assert torch.allclose(untrained(x), model(x), atol=1e-6)
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=5e-4), []
    for index in islice(shuffled(600, 256, seed=3), 40 * 2):
        optimizer.zero_grad()
        expected.append(nn.MSELoss()(model(x[index]), x[index]))
        expected[-1].backward()
        optimizer.step()
    assert torch.allclose(torch.stack(losses), torch.stack(expected), rtol=1e-4, atol=0)
    assert torch.allclose(sae.atoms, model.write.weight.T, atol=1e-5)
    assert torch.allclose(sae.encoder, model.read.weight, atol=1e-5)
    assert torch.allclose(sae.encode(scale * TEST), model.codes(scale * TEST), atol=1e-4)
    assert torch.allclose(sae(scale * TEST), model(scale * TEST), atol=1e-4)


@pytest.mark.parametrize("ingredient", asdict(Recipe()))
@pytest.mark.parametrize("name", RECIPES)
def test_each_ingredient_is_switched_alone(name, ingredient, monkeypatch):
    recipe = replace(RECIPES[name], **{ingredient: name == "plain"})
    seen = set()

    def watch(owner, function, note):
        real = getattr(owner, function)
        monkeypatch.setattr(owner, function, lambda *given: seen.add(note(*given)) or real(*given))

    watch(training, "_initialise", lambda *_: "start_on_rows")
    watch(training, "revive_dead_atoms", lambda *_: "revive")
    watch(training.Trainer, "step", lambda trainer, _: type(trainer.optimizer))
    sae = ca.fit_sae(TRAIN, k=4, steps=40, recipe=name + "-+"[name == "plain"] + ingredient)
    assert asdict(recipe) == {
        "standardise": bool(sae.mean.any()),
        "start_on_rows": "start_on_rows" in seen,
        "unit_atoms": torch.allclose(sae.atoms.norm(dim=1), torch.ones(128)),
        "revive": "revive" in seen,
        "tuned_optimizer": torch.optim.AdamW not in seen,
    }


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_learns_by_the_plain_recipe_and_is_saved_and_exported(kind, tmp_path):
    sae = ca.fit_sae(TRAIN, kind, k=8, steps=400, learning_rate=3e-3, recipe="plain")
    quality = ca.evaluate(sae, TEST)
    assert quality.explained_variance > 0.4 and abs(quality.active_atoms / 8 - 1) < 0.2
    has_unit_atoms = torch.allclose(sae.atoms.norm(dim=1), torch.ones(128))
    assert has_unit_atoms == (kind in ("vanilla", "mp", "archetypal"))
    saved = ca.load(sae.save(tmp_path / "saved"))
    assert saved.recipe == sae.recipe != Recipe() and torch.equal(saved(TEST), sae(TEST))
    exported = ca.load(ca.export_dictionary(sae, tmp_path / "exported"))
    assert torch.isclose(exported(TEST), sae(TEST), atol=1e-4).all(1).float().mean() > 0.99


def test_a_run_by_one_recipe_is_not_taken_for_the_other(tmp_path):
    alike = {"steps": 5, "batch_size": 256, "learning_rate": 1e-3, "precision": "float32"}
    ca.fit_sae(TRAIN, out=tmp_path, **alike)
    with pytest.raises(ca.InputError, match="overwrite=True"):
        ca.fit_sae(TRAIN, out=tmp_path, recipe="plain", **alike)
    with pytest.raises(ca.InputError, match="Did you mean 'plain'"):
        ca.fit_sae(TRAIN, recipe="plan")
    with pytest.raises(ca.InputError, match="Did you mean 'revive'"):
        ca.fit_sae(TRAIN, recipe="plain+revival")

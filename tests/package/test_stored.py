"""Files that a release wrote still open, and give what they gave then. Never rewrite them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.core.dictionary import _families
from centroid_affinity.dictionaries.training import Trainer

STORED = Path(__file__).parents[1] / "stored" / "v1"
THEN = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(scope="module")
def rows():
    return ca.load(STORED / "features")["inputs"]


def test_feature_store(rows):
    assert torch.equal(rows[:2].tensor(), torch.tensor(THEN["rows"]))
    assert rows.shape == (48, 4) and rows.classes == ["cat", "dog"]
    assert len(rows.split("test")) == 12 and rows.labels.bincount().tolist() == [24, 24]


@pytest.mark.parametrize("name", THEN["outputs"])
def test_dictionary(name, rows):
    dictionary, x, then = ca.load(STORED / name), rows[:2].tensor(), THEN["outputs"][name]
    output = dictionary.predict_proba(x) if name.startswith("cbm") else dictionary(x)
    assert torch.allclose(dictionary.encode(x), torch.tensor(then["codes"]), atol=1e-4)
    assert torch.allclose(output, torch.tensor(then["output"]), atol=1e-4)


def test_every_kind_has_an_example():
    kinds = {name.replace("/", "-") for name in _families() if not name.startswith("example/")}
    assert kinds == set(THEN["outputs"])


def test_checkpoint_resumes(rows, tmp_path, monkeypatch):
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: steps.append(1) or step(*given))
    folder = shutil.copytree(STORED / "checkpoint", tmp_path / "run")
    sae = ca.fit_sae(rows, n_atoms=4, k=2, steps=6, precision="float32", device="cpu", out=folder)
    assert len(steps) == 3
    assert torch.allclose(sae.atoms, torch.tensor(THEN["resumed"]), atol=1e-4)

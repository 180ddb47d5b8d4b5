"""Transcoders, against a planted map, scikit-learn's score and their own plain network."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import r2_score
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import generator, seeded

KINDS = ["vanilla", "topk", "batchtopk", "jumprelu"]


@pytest.fixture(scope="module")
def planted():
    """Inputs made of two of 24 directions, each of which writes another direction, in odd units."""
    draw = generator(7)
    reads, writes = (F.normalize(torch.randn(24, d, generator=draw), dim=1) for d in (32, 12))
    chosen = torch.rand(5000, 24, generator=draw).topk(2).indices
    amounts = 0.5 + torch.rand(5000, 2, 1, generator=draw)
    return (
        (amounts * reads[chosen]).sum(1) * 50 + 20,
        (amounts * writes[chosen]).sum(1) / 99,
        writes,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_learns_a_planted_map_and_survives_saving(planted, kind, tmp_path):
    x, y, writes = planted
    k = 4 if kind == "vanilla" else 2  # a ReLU has no jump with which to shut out near misses
    fitted = ca.fit_transcoder(x[:4000], y[:4000], kind, n_atoms=48, k=k, steps=400, out=tmp_path)
    x, y = x[4000:], y[4000:]
    score = fitted.explained_variance(x, y)
    assert score == pytest.approx(r2_score(y, fitted(x), multioutput="variance_weighted"), abs=1e-5)
    assert score > 0.8 and (writes @ fitted.atoms.T).amax(1).mean() > 0.95
    again = ca.load(tmp_path)
    assert isinstance(again, ca.Transcoder) and again.kind == kind
    assert torch.equal(again(x), fitted(x))
    torch.testing.assert_close(again.as_network()(x), fitted(x), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_its_regions_are_its_sets_of_active_atoms(kind):
    x = 4 * torch.rand(3000, 2, generator=generator(0)) - 2
    fitted = ca.fit_transcoder(x, x.prod(1, keepdim=True), kind, n_atoms=12, k=3, steps=60)
    found, network = ca.partition(fitted), fitted.as_network().double()
    assert float(found.areas.sum()) == pytest.approx(16)
    torch.testing.assert_close(found(x), network(x.double()))
    active = network[:2](found.interior_points) > 0
    assert len(active.unique(dim=0)) == len(found) > 10


def test_on_stored_features_and_bad_input():
    with seeded(0):
        model, data = nn.Sequential(nn.Linear(3, 5), nn.ReLU()), torch.randn(200, 3)
    features = ca.extract(model, data, spaces=["inputs", "activations"])
    x, y = features["inputs"], features["activations"]
    fitted = ca.fit_transcoder(x, y, steps=5)
    assert fitted.encode(x).shape == (200, 6) and fitted(x).shape == (200, 5)
    refusals = {
        "different samples": lambda: ca.fit_transcoder(x[:100], y[100:]),
        "one for each": lambda: ca.fit_transcoder(x, y[:9]),
        "Unknown kind": lambda: ca.fit_transcoder(x, y, "mp"),
        "third argument": lambda: ca.fit_transcoder(x, "topk"),
        "reads 3": lambda: fitted.encode(y),
        "y has width 3": lambda: fitted.explained_variance(x, x),
        "is a transcoder": lambda: ca.evaluate(fitted, x),
    }
    for message, call in refusals.items():
        with pytest.raises(ca.CentroidAffinityError, match=message):
            call()


def test_its_atoms_are_not_compared_with_concepts():
    x = torch.randn(400, 6, generator=generator(0))
    transcoder = ca.fit_transcoder(x, x.flip(1), k=2, steps=5)
    reference = ca.null_dictionary(x, n_atoms=3, k=1)
    for measure in (ca.align, ca.calibrate, ca.containment):
        with pytest.raises(ca.InputError, match="is a transcoder"):
            measure(transcoder, reference, x)
    assert ca.calibrate(transcoder, reference, x, geometric=False).observed["r2"] > 0

"""Each metric of `align`, worked out from its equation with NumPy and scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso, LinearRegression, RidgeCV
from sklearn.model_selection import KFold, cross_val_predict

import centroid_affinity as ca
from centroid_affinity.cones import code_metrics
from centroid_affinity.core.rows import as_rows


def linear(atoms, bias=0.0):
    return ca.as_dictionary(atoms=atoms, encode=lambda x: (x @ atoms.T + bias).relu())


@pytest.fixture(scope="module")
def case():
    draw = torch.Generator().manual_seed(3)
    x = torch.randn(400, 12, generator=draw) * torch.linspace(0.3, 2, 12) + 0.5
    bias = torch.full((20,), -2.0)
    bias[7] = -1e6  # a dead atom
    sae, reference = (torch.randn(n, 12, generator=draw) for n in (20, 5))
    return linear(sae, bias), linear(reference), x


def r2(truth, guess):
    return 1 - ((truth - guess) ** 2).sum() / ((truth - truth.mean(0)) ** 2).sum()


@pytest.mark.parametrize("basis", ["weights", "patterns"])
def test_equations_6_to_8(case, basis):
    sae, reference, x = case
    atoms, concepts = sae.atoms.double().numpy(), reference.atoms.double().numpy()
    concepts = concepts @ np.cov(x.T) if basis == "patterns" else concepts
    d, v = (m / np.linalg.norm(m, axis=1, keepdims=True) for m in (atoms, concepts))
    lasso = Lasso(0.05 / 24, positive=True, fit_intercept=False, tol=1e-12, max_iter=100_000)
    alpha = lasso.fit(d.T, v.T).coef_
    found = ca.align(sae, reference, x, basis=basis, l1=0.05)
    assert found.residual == pytest.approx(np.linalg.norm(v - alpha @ d, axis=1).mean(), abs=1e-4)
    assert found.support == (alpha > 0).sum(1).mean()
    assert found.coverage == pytest.approx(((alpha @ d) ** 2).sum(1).mean(), abs=1e-4)
    assert found.rho_geom == pytest.approx(abs(np.corrcoef(d, v)[:20, 20:]).max(1).mean())


def test_equations_9_to_12(case):
    sae, reference, x = case
    z, y = np.delete(sae.encode(x).double().numpy(), 7, 1), reference.encode(x).double().numpy()
    correlations = abs(np.corrcoef(z.T, y.T)[:19, 19:])
    match = correlations.argmax(1)
    shares = np.unique(match, return_counts=True)[1] / 19

    def top(codes, k):
        return [i for i in np.argsort(-codes)[:k] if codes[i] > 0]

    scores = []
    for atoms, concepts in zip(z, y, strict=True):
        named, true = {match[j] for j in top(atoms, 4)}, set(top(concepts, 2))
        p, r = len(named & true) / max(1, len(named)), len(named & true) / max(1, len(true))
        scores.append([p, r, 2 * p * r / (p + r) if p else 0])

    found = ca.align(sae, reference, x, top_atoms=4, top_concepts=2)
    assert found.dead_share == pytest.approx(1 / 20)
    assert found.rho_act == pytest.approx(correlations.max(1).mean())
    assert found.r2 == pytest.approx(r2(y, LinearRegression().fit(z, y).predict(z)))
    assert found.match_entropy == pytest.approx(-(shares * np.log(shares)).sum() / np.log(5))
    assert found.match_entropy_bits == pytest.approx(-(shares * np.log2(shares)).sum())
    assert [found.precision, found.recall, found.f1] == pytest.approx(np.mean(scores, 0))

    folds = KFold(5, shuffle=True, random_state=0)
    guess = cross_val_predict(RidgeCV(np.logspace(-2, 5, 15)), z, y, cv=folds)
    assert found.r2_held_out == pytest.approx(r2(y, guess), abs=0.015)


def test_many_atoms_give_the_same_metrics(case, monkeypatch):
    plain = ca.align(*case)
    monkeypatch.setattr(code_metrics, "_MANY", 10)
    lean = ca.align(*case)
    assert lean.r2_held_out == pytest.approx(plain.r2_held_out, abs=0.005)
    assert replace(lean, r2_held_out=plain.r2_held_out).to_dict() == pytest.approx(plain.to_dict())


def noise_pair(n_atoms):
    """A dictionary and a reference that read different columns."""
    draw = torch.Generator().manual_seed(0)
    atoms = torch.randn(n_atoms, 44, generator=draw) * (torch.arange(44) >= 4)
    return linear(atoms), linear(torch.eye(44)[:4]), torch.randn(80, 44, generator=draw)


def test_more_atoms_than_rows_is_warned_of_and_held_out_r2_is_not_fooled():
    with pytest.warns(ca.CentroidAffinityWarning, match="r2 can be 1 even on noise"):
        found = ca.align(*noise_pair(200))
    assert found.r2 > 0.999 and found.r2_held_out < 0.05


def test_folds_never_divide_an_image():
    sae, reference, x = noise_pair(200)
    tokens = as_rows(x.repeat_interleave(8, 0))  # each image's eight tokens are the same
    by_image = replace(tokens, sample=torch.arange(80).repeat_interleave(8))
    assert ca.align(sae, reference, tokens).r2_held_out > 0.95
    assert ca.align(sae, reference, by_image).r2_held_out < 0.05


def test_bad_input(case):
    sae, reference, x = case
    with pytest.raises(ca.InputError, match="Did you mean 'patterns'"):
        ca.align(sae, reference, x, basis="pattern")
    with pytest.raises(ca.InputError, match="width 5"):
        ca.align(sae, reference, x[:, :5])
    with pytest.raises(ca.InputTypeError, match="bare atoms, with as_dictionary"):
        ca.align(sae.atoms, reference, x)
    with pytest.raises(ca.InputError, match="the same for every row"):
        ca.align(sae, reference, x[:1].expand(9, -1))

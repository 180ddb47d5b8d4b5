"""What large dictionaries do to save time and memory gives the plain results."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.cones import alignment, null_codes, problem
from centroid_affinity.cones.calibration import measure
from centroid_affinity.cones.encoded import Labelled
from centroid_affinity.cones.found import ConceptTests, null_scores
from centroid_affinity.cones.nulls import NULLS, Nulls, null_generator
from centroid_affinity.core.rows import as_rows

X = torch.randn(600, 12, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 13) + 3
LABELS, CPU = (X[:, -3:] > 3).double(), torch.device("cpu")


@pytest.mark.parametrize(("width", "k"), [(5, 5), (40, 1), (300, 7), (5003, 32)])
def test_top_entries_are_those_of_topk_with_ties_and_negative_scores(width, k):
    scores = torch.randn(60, width, generator=torch.Generator().manual_seed(width))
    scores[:20], scores[20:30], scores[30] = scores[:20].round(), scores[20:30] - 2.5, 0
    values, columns = null_codes.top_entries(scores.numpy(), k)
    assert np.array_equal(np.sort(values)[:, ::-1], scores.topk(k).values.relu())
    assert np.array_equal(np.take_along_axis(scores.numpy(), columns, 1) * (values > 0), values)
    assert all(len({*c[v > 0]}) == (v > 0).sum() for c, v in zip(columns, values, strict=True))


@pytest.mark.parametrize("room", [2**27, 14_000, 5000, 1])
def test_shared_products_give_each_draws_own_scores(room, monkeypatch):
    monkeypatch.setattr(null_codes, "_ROOM", room)
    halves = [Labelled(as_rows(X[i::2]), LABELS[i::2].numpy(), np.arange(300) % 3) for i in (0, 1)]
    tests, nulls = ConceptTests(*halves, [*"abc"], CPU, seed=0), Nulls(halves[0].rows, CPU)
    source = null_generator(0)
    groups = [
        g for kind in NULLS for g in null_codes.related_draws(nulls, kind, 260, 9, 1800, source)
    ]
    plain = [
        tests.choose(nulls.with_atoms(g.atoms(n), 3)).scores for g in groups for n in range(len(g))
    ]
    shared = null_scores(tests, nulls, (260, 3), draws=9)
    assert shared.reshape(27, 2, 3) == pytest.approx(np.array(plain), abs=1e-4)


def test_a_quick_reference_leaves_out_only_the_regressions(monkeypatch):
    monkeypatch.setattr(alignment, "_MOST_REGRESSED", 100)
    labels = LABELS.float().masked_fill(X[:, :3] > 4, torch.nan)
    whole, quick = (alignment.Reference(labels, X, [], 0, CPU, 0, quick=q) for q in (False, True))
    small, large = (ca.null_dictionary(X, n_atoms=n, k=2) for n in (100, 101))
    assert measure(quick, small).scores == measure(whole, small).scores
    with pytest.warns(ca.CentroidAffinityWarning, match="R² is left out"):
        found = measure(quick, large)
    expected = measure(whole, large)
    left_out = dict.fromkeys(["r2", "r2_held_out"], np.nan)
    assert found.scores == pytest.approx(expected.scores | left_out, nan_ok=True)
    torch.testing.assert_close(found.codes.correlations, expected.codes.correlations)


def test_targets_in_turns_have_the_same_cones(monkeypatch):
    whole = ca.cone_fit(X[:50].double(), X[50:90].double())
    monkeypatch.setattr(problem, "_AT_ONCE", 7 * 50)
    parts = ca.cone_fit(X[:50].double(), X[50:90].double())
    torch.testing.assert_close(parts.coefficients, whole.coefficients, atol=1e-5, rtol=0)


def test_sparse_pooled_codes_give_the_same_probe():
    rows, dictionary = (
        replace(as_rows(X), sample=torch.arange(600) % 200),
        ca.null_dictionary(X, n_atoms=60, k=2),
    )
    classes = (X[:200, -1] > 3).long()
    dense, sparse = (ca.pooled_codes(dictionary, rows, sparse=s) for s in (False, True))
    torch.testing.assert_close(sparse.to_dense(), dense)
    accuracy = ca.probe_accuracy(dense, classes, dense, classes)
    assert ca.probe_accuracy(sparse, classes, sparse, classes) == pytest.approx(accuracy, abs=0.011)

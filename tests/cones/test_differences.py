"""How often the interval of a difference misses, for dictionaries that are equally good."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom

import centroid_affinity as ca
from centroid_affinity.cones.differences import difference, jackknife
from centroid_affinity.cones.encoded import Labelled
from centroid_affinity.cones.found import ConceptTests
from centroid_affinity.core.rows import as_rows

M, N = 4, 240
AXES = ca.as_dictionary(atoms=torch.eye(M), encode=torch.relu)


def scored(x, labels, classes, length=1, names="abcd"):
    """Samples have `length` rows each, and every second one is held out."""
    sample, position = map(torch.tensor, np.divmod(np.arange(len(x)), length))
    rows = replace(as_rows(x), sample=sample, position=position)
    masks = [sample.numpy() % 2 == i for i in (0, 1)]
    parts = [Labelled(rows[m], labels[m], classes[i::2], True) for i, m in enumerate(masks)]
    tests = ConceptTests(*parts, [*names], torch.device("cpu"), seed=0)
    return jackknife(tests, tests.choose(AXES))


def two_views(kind, draw, ratio=1.0):
    """The same labels through two noises, which the rows of a unit of evidence share."""
    classes = np.arange(N) // (N // 30) * (kind != "samples")
    length = 6 if kind == "rows" else 1
    unit = classes if kind == "classes" else np.arange(N).repeat(length)
    labels = 1.0 * (draw.random((N * length, M)) < 0.4)
    labels = labels[classes] if kind == "classes" else labels
    return [
        scored(
            labels + noise * (draw.normal(size=(N, M))[unit] + draw.normal(size=labels.shape) / 2),
            labels,
            classes,
            length,
        )
        for noise in (0.4, 0.4 * ratio)
    ]


@pytest.mark.parametrize("kind", ["samples", "within classes", "classes", "rows"])
def test_equally_good_dictionaries_differ_as_often_as_the_interval_says(kind):
    draw, trials = np.random.default_rng(0), 80
    tables = [difference(*([one] for one in two_views(kind, draw))) for _ in range(trials)]
    overall, each = map(pd.concat, zip(*tables, strict=True))
    often = binom.ppf(0.999, trials, 0.05)
    for score, lines in overall.groupby("score"):
        assert lines.differs.sum() <= often
        standard_error = (lines.high - lines.low).mean() / 4
        assert 0.8 < standard_error / lines.difference.std() < 1.6  # nor is it needlessly wide
        own = each.xs(score)
        assert ((own.low > 0) | (own.high < 0)).sum() <= binom.ppf(0.999, len(own), 0.05)
        assert own.differs.to_numpy().reshape(trials, M).any(1).sum() <= often


@pytest.mark.parametrize("kind", ["samples", "within classes", "classes", "rows"])
def test_a_noisier_dictionary_is_told_apart(kind):
    clear, noisy = two_views(kind, np.random.default_rng(1), ratio=3)
    overall, each = difference([clear], [noisy])
    assert overall.differs.all() and (overall.low > 0).all() and each.differs.any()
    assert overall.difference.tolist() == pytest.approx((clear.scores - noisy.scores).mean(1))


def test_the_changes_are_those_of_scoring_again_without_a_sample():
    draw = np.random.default_rng(2)
    labels, classes = 1.0 * (draw.random((200, M)) < 0.4), np.arange(40) // 10
    labels[draw.random(200) < 0.2, 1] = np.nan
    x = np.nan_to_num(labels) + 0.5 * draw.normal(size=labels.shape)
    whole = scored(x, labels, classes, 5)
    labels[35:40] = np.nan
    without = scored(x, labels, classes, 5).scores - whole.scores
    assert whole.changes[0].loc[7].tolist() == pytest.approx(without.ravel(), abs=1e-6)


def test_sides_are_averaged_and_concepts_without_a_score_are_left_out():
    draw = np.random.default_rng(3)
    labels, classes = 1.0 * (draw.random((N, M)) < 0.4), np.zeros(N, int)
    labels[:, 3] = 0
    a, b = (scored(labels + draw.normal(size=(N, M)), labels, classes) for _ in range(2))
    (whole, each), (half, _) = difference([a], [b]), difference([a], [a, b])
    columns = ["difference", "low", "high"]
    assert np.allclose(half[columns], whole[columns] / 2) and whole.notna().all(axis=None)
    assert each.low.isna().tolist() == [False, False, False, True] * 2
    assert not any(table.differs.any() for table in difference([a], [a]))
    with pytest.raises(ca.InputError, match="different concepts"):
        difference([a], [scored(labels, labels, classes, names="wxyz")])


def test_two_classes_give_no_interval_for_a_label_by_class():
    draw, classes = np.random.default_rng(4), np.arange(N) // (N // 2)
    labels = 1.0 * (draw.random((N, M)) < 0.4)
    labels[:, 0] = classes
    a, b = (scored(labels + draw.normal(size=(N, M)), labels, classes) for _ in range(2))
    overall, each = difference([a], [b])
    assert each.low.isna().tolist() == [True, False, False, False] * 2
    assert not each.xs("a", level="concept").differs.any()
    assert overall.difference.tolist() == pytest.approx(each.difference.groupby("score").mean())

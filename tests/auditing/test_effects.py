"""Effects and their intervals, against textbook formulas and against simulated truth."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from centroid_affinity.auditing.effects import adjust, adjusted_patterns
from centroid_affinity.auditing.groups import group_accuracies, worst_groups
from centroid_affinity.auditing.intervals import effect_table, margins, standard_errors


def table_of(concepts, classes, outcomes, groups=None, lead=10):
    fit = adjust(concepts, classes, [f"c{n}" for n in range(concepts.shape[1])])
    return effect_table(fit, outcomes.reshape(len(classes), -1), lead, groups)


@pytest.mark.parametrize("size", [1, 5])
def test_estimates_and_errors_are_those_of_the_full_regression(size):
    draw, n = np.random.default_rng(0), 120
    classes, groups = draw.integers(3, size=n) * 7, draw.permutation(n) // size
    concepts = np.c_[draw.random(n) < 0.2, draw.random((n, 2))]
    y = draw.normal(size=(n, 4)) * (1 + 3 * concepts[:, :1]) + classes[:, None] + concepts[:, 1:2]
    x = np.c_[concepts, classes[:, None] == [0, 7, 14]]
    bread = np.linalg.inv(x.T @ x)
    beta, maker = bread @ x.T @ y, np.eye(n) - x @ bread @ x.T
    terms, columns = [], []
    for members in (groups == g for g in np.unique(groups)):
        values, vectors = np.linalg.eigh(maker[np.ix_(members, members)])
        a = (vectors / np.sqrt(values)) @ vectors.T @ x[members] @ bread[:, :3]
        terms.append(a.T @ (maker @ y)[members])
        columns.append(maker[:, members] @ a)
    plain = np.outer(bread.diagonal()[:3], np.square(maker @ y).sum(0) / (n - 6))
    robust = np.square(terms).sum(0)
    spectra = [np.linalg.eigvalsh(g @ g.T) for g in np.transpose(columns, (2, 0, 1))]

    fit = adjust(concepts, classes, [*"abc"])
    errors, freedom = standard_errors(fit, y, groups if size > 1 else None)
    assert (robust[0] > plain[0]).any() and np.allclose(errors**2, np.maximum(robust, plain))
    assert np.allclose(np.vstack(adjusted_patterns(fit, y)), beta)
    assert freedom == pytest.approx([s.sum() ** 2 / (s @ s) for s in spectra], rel=0.1)


def test_a_rare_noisy_concept_gets_welchs_interval():
    draw, has = np.random.default_rng(1), np.arange(300) < 8
    y = draw.normal(size=300) * np.where(has, 20, 1)
    line = table_of(has[:, None], np.zeros(300), y).iloc[0]
    welch = stats.ttest_ind(y[has], y[~has], equal_var=False).confidence_interval()
    assert [line.low, line.high] == pytest.approx([*welch], abs=0.03 * (welch.high - welch.low))


def confounded(draw, n, case):
    """Snow has an effect of 3. Trees go with it and with the class, and have none."""
    groups = np.arange(n) // 8 if case == "groups" else np.arange(n)
    wolf = (draw.random(n) < 0.5)[groups]
    snow = draw.random(n)[groups] < np.where(wolf, 0.85, 0.15)
    trees = draw.random(n)[groups] < 0.1 + 0.3 * wolf + 0.5 * snow
    noise = draw.normal(size=n)[groups] + 0.5 * draw.normal(size=n)
    y = 5 * wolf + 3 * snow + noise * (1 + 2 * (snow != wolf) * (case == "uneven"))
    concepts = np.c_[snow, trees].astype(float)
    concepts[draw.random(n) < 0.6 * (case == "unknown"), 0] = np.nan
    return table_of(concepts, wolf, y, groups if case == "groups" else None)


@pytest.mark.parametrize("case", ["plain", "uneven", "groups", "unknown"])
def test_intervals_cover_the_truth_as_often_as_they_claim(case):
    draw = np.random.default_rng(2)
    low, high = np.transpose([confounded(draw, 480, case)[["low", "high"]] for _ in range(300)])
    covered = ((low.T <= [3, 0]) & (high.T >= [3, 0])).mean(0)
    assert (covered >= 0.92).all() and (covered <= 0.99).all(), covered


@pytest.mark.parametrize("skewed", [False, True])
def test_choosing_among_many_classes_and_concepts_finds_nothing_in_noise(skewed):
    draw, classes, alarms, missed = np.random.default_rng(3), np.arange(600) % 30, [], []
    for _ in range(150):
        concepts = draw.random((600, 8)) < draw.uniform(0.02, 0.4, (30, 8))[classes]
        noise = draw.gumbel(size=(600, 30)) if skewed else draw.normal(size=(600, 30))
        table = table_of(concepts, classes, margins(8 * np.eye(30)[classes] + noise))
        alarms.append(table.used.any())
        missed += [*((table.low > 0) | (table.high < 0))]
    assert np.mean(alarms) <= 0.08 and np.mean(missed) <= 0.06


def test_the_class_that_is_moved_most_may_be_pushed_down():
    draw, classes = np.random.default_rng(4), np.arange(400) % 4
    has = draw.random((400, 1)) < 0.5
    logits = draw.normal(size=(400, 4)) + has * [0, 1, -3, 0]
    line = table_of(has, classes, margins(logits)).iloc[0]
    assert line.outcome == 2 and line.low < -3 - 1 / 3 < line.high and line.used
    pair = table_of(has, classes % 2, margins(logits[:, 1:3])).iloc[0]
    assert pair.outcome == 0 and pair.low < 4 < pair.high


def test_what_the_data_cannot_tell_is_na_with_its_reason():
    draw, wolf = np.random.default_rng(5), np.arange(200) % 2
    collar, place = draw.random(200) < 0.5, np.arange(200)
    cases = {
        "never varies within a class": wolf,
        "same in all samples": np.ones(200),
        "told apart from 'c3'": collar,
        "told apart from 'c2'": ~collar,
        "closely with the class": wolf ^ (place < 2),
        "too few samples of one class": place == 9,
        "labels are known": np.where(place < 6, draw.random(200), np.nan),
        "": draw.random(200),
    }
    y = 6 * wolf + 4 * collar + draw.normal(size=200)
    table = table_of(np.stack([*cases.values()], 1).astype(float), wolf, y, lead=3)
    assert all(part in reason for part, reason in zip(cases, table.reason, strict=True))
    assert table.used.tolist() == [pd.NA] * 7 + [False] and table.effect[:4].isna().all()
    crowded = table_of(draw.random((12, 10)), wolf[:12], y[:12])
    assert crowded.used.isna().all() and crowded.reason.str.contains("so many concepts").all()


@pytest.mark.parametrize("n_classes", [2, 56])
def test_a_coin_with_a_wide_interval_is_neither_rare_nor_like_a_class(n_classes):
    draw, classes = np.random.default_rng(0), np.arange(112) % n_classes
    coins = (draw.random((112, 6)) < 0.3).astype(float)
    table = table_of(coins, classes, draw.normal(size=112), lead=0.1)
    assert table.reason[table.used.isna()].str.contains("zero or large").sum() >= 5


def test_an_exact_model_uses_only_what_it_reads():
    draw, wolf = np.random.default_rng(6), np.arange(400) % 2
    concepts = draw.random((400, 30)).astype(np.float32)
    y = 100 + 3.3 * concepts[:, 0] + np.float32(0.7) * wolf.astype(np.float32)
    assert table_of(concepts, wolf, y.astype(float)).used.tolist() == [True] + [False] * 29
    assert not table_of(concepts, wolf, np.zeros(400)).used.any()


@pytest.mark.parametrize(("size", "worst"), [(2, "a without 'c'"), (8, "b with 'c'")])
def test_a_small_group_is_worst_only_if_that_is_no_accident(size, worst):
    classes, has = np.repeat([0, 1, 1], [40, 40, size]), np.repeat([0.0, 0, 1], [40, 40, size])
    correct, has[0] = (has == 0) & (np.arange(len(has)) >= 9), np.nan
    groups = group_accuracies(correct, has[:, None], classes, ["c"], {0: "a", 1: "b"})
    assert groups.samples.tolist() == [39, 40, size] and groups.accuracy.tolist() == [31 / 39, 1, 0]
    assert worst_groups(groups).worst_group["c"] == worst

"""The error rates and the power of "encoded" and "found", on fresh data whose truth is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom, kstest

import centroid_affinity as ca
from centroid_affinity.cones.encoded import Labelled, discoveries
from centroid_affinity.cones.found import (
    Choice,
    ConceptTests,
    against_nulls,
    null_scores,
    verdict_table,
)
from centroid_affinity.cones.nulls import NULLS, Nulls
from centroid_affinity.core.rows import Samples, as_rows


def encoded(x, labels, classes, names=None):
    """The table for plain arrays, of which every second row is held out."""
    labels = np.asarray(labels, float)
    halves = [Labelled(as_rows(x[i::2]), labels[i::2], classes[i::2]) for i in (0, 1)]
    names = names or [f"c{n}" for n in range(labels.shape[1])]
    return ConceptTests(*halves, names, torch.device("cpu"), seed=0).encoded


def clusters(draw, n=400, n_classes=10, width=24):
    classes = draw.integers(n_classes, size=n)
    return 2 * draw.normal(size=(n_classes, width))[classes] + draw.normal(size=(n, width)), classes


def mixtures(seed, n=2400, n_atoms=48, width=32):
    draw = torch.Generator().manual_seed(seed)
    atoms = torch.nn.functional.normalize(torch.randn(n_atoms, width, generator=draw))
    chosen = torch.rand(n, n_atoms, generator=draw).topk(3).indices
    amounts = torch.zeros(n, n_atoms).scatter_(1, chosen, 0.5 + torch.rand(n, 3, generator=draw))
    return amounts @ atoms + 0.02 * torch.randn(n, width, generator=draw), amounts > 0, atoms


def rarely(events, trials):
    """Whether so many events fit a rate of 5%, with 99.9% of binomial counts at or below."""
    return events <= binom.ppf(0.999, trials, 0.05)


IMPOSTORS = {
    "coins": lambda draw, classes: draw.random((len(classes), 20)) < 0.5,
    "loaded coins": lambda draw, classes: (
        draw.random((len(classes), 20)) < draw.uniform(0.1, 0.9, (30, 20))[classes]
    ),
    "dealt to classes": lambda draw, classes: (draw.random((30, 20)).argsort(0) < 10)[classes],
}


@pytest.mark.parametrize("kind", IMPOSTORS)
def test_impostors_are_not_encoded(kind):
    tables = []
    for seed in range(20):
        x, classes = clusters(draw := np.random.default_rng(seed), n_classes=30)
        tables.append(encoded(x, IMPOSTORS[kind](draw, classes), classes))
    assert all(table.encoded.notna().all() for table in tables)
    assert rarely(sum(table.encoded.any() for table in tables), len(tables))
    assert kstest(pd.concat(tables).encoded_p, "uniform").pvalue > 0.001


def test_loaded_coins_would_pass_if_the_classes_were_ignored():
    x, classes = clusters(draw := np.random.default_rng(0))
    assert encoded(x, IMPOSTORS["loaded coins"](draw, classes), 0 * classes).encoded.mean() > 0.8


def test_planted_concepts_are_encoded_among_impostors():
    hits, false_shares = [], []
    for seed in range(8):
        x, classes = clusters(draw := np.random.default_rng(seed), n=800, n_classes=30)
        marks = draw.random((800, 4)) < draw.uniform(0.2, 0.8, (30, 4))[classes]
        traits = (draw.random((30, 4)).argsort(0) < 15)[classes]
        x[:, :8] += np.hstack([marks, 10 * traits])
        impostors = [IMPOSTORS[kind](draw, classes) for kind in IMPOSTORS]
        passed = encoded(x, np.hstack([marks, traits, *impostors]), classes).encoded
        hits.append(passed[:8].mean()), false_shares.append(passed[8:].sum() / passed.sum())
    assert np.mean(hits) > 0.9
    assert np.mean(false_shares) < 0.05 + 3 * np.std(false_shares) / 8**0.5


def test_one_concept_is_encoded_among_hundreds_of_coins():
    draw = np.random.default_rng(0)
    x, labels = draw.normal(size=(200, 8)), draw.random((200, 400)) < 0.5
    x[:, 0] += 3 * labels[:, 0]
    table = encoded(x, labels, np.zeros(200, int))
    assert table.encoded.iloc[0] and table.encoded.sum() <= 2 and table.encoded.notna().all()


@pytest.mark.parametrize(
    ("by_class", "names", "expected"),
    [
        ([[0], [1]], ["barks"], [None]),
        ([[0, 1], [1, 0]], ["barks", "purrs"], [None, None]),
        ([[1, 0], [0, 1]], ["class 0", "class 1"], [True, True]),
        ([[1, 0], [0, 1]], ["random_0", "concept 1"], [None, None]),
        ([[1], [1], [0], [0]], ["furry"], [None]),
        (np.eye(3), ["a", "b", "c"], [True] * 3),
        (np.eye(4)[:, [0, 1, 1]], ["is 0", "is 1", "has 10 legs"], [True, True, None]),
    ],
)
def test_few_classes_cannot_be_told_from_a_concept(by_class, names, expected):
    x, classes = clusters(np.random.default_rng(0), n_classes=len(by_class))
    table = encoded(x, np.array(by_class)[classes], classes, names)
    assert table.encoded.array.equals(pd.array(expected, "boolean"))
    assert ["too few classes" in reason for reason in table.reason] == [e is None for e in expected]


@pytest.mark.parametrize("slips", [1, 12, 50])
def test_a_trait_with_a_few_slips_is_not_called_absent(slips):
    x, classes = clusters(draw := np.random.default_rng(0), n=1200, n_classes=30)
    trait = classes % 2 == 0
    x[:, 0] += 8 * trait
    trait[draw.permutation(1200)[:slips]] ^= True
    line = encoded(x, trait[:, None], classes).iloc[0]
    assert line.encoded is pd.NA and "give it by class" in line.reason


def test_a_label_that_never_varies_when_held_out_cannot_be_judged():
    x, classes = clusters(np.random.default_rng(0))
    labels = np.column_stack([x[:, 0] > 0, np.arange(400) % 4 == 0, np.full(400, np.nan)])
    assert encoded(x, labels, 0 * classes).encoded.isna().tolist() == [False, True, True]


@pytest.mark.parametrize("unit", ["image", "group"])
def test_patches_and_copies_are_not_independent_samples(unit):
    """Each of 60 things has a look of its own, 12 rows, and 30 coins."""
    draw = np.random.default_rng(0)
    thing = torch.arange(60).repeat_interleave(12)
    x = torch.tensor(draw.normal(size=(60, 64))[thing] + 0.1 * draw.normal(size=(720, 64))).float()
    coins = (draw.random((60, 30)) < 0.5)[thing]
    copies = Samples([*map(str, range(720))], [-1] * 720, ["test"] * 720, [], thing.tolist())
    rows = replace(as_rows(x), **({"sample": thing} if unit == "image" else {"_samples": copies}))
    dictionary = ca.null_dictionary(x, n_atoms=8, k=2)
    assert ca.calibrate(dictionary, coins, rows, per_concept=True).encoded.sum() <= 1
    assert ca.calibrate(dictionary, coins, x, per_concept=True).encoded.all()  # the control


def test_a_group_that_training_saw_gives_no_evidence():
    draw = np.random.default_rng(0)
    x, coins = (
        np.tile(draw.normal(size=(40, 64)), (2, 1)),
        np.tile(draw.random((40, 5)) < 0.5, (2, 1)),
    )
    twice = Samples(
        [*map(str, range(80))], [-1] * 80, ["train"] * 40 + ["test"] * 40, [], [*range(40)] * 2
    )
    rows, dictionary = replace(as_rows(x), _samples=twice), ca.null_dictionary(x, n_atoms=8, k=2)
    table = ca.calibrate(dictionary, coins, rows, per_concept=True)
    assert table.encoded.isna().all() and table.verdict.str.contains("groups").all()


@pytest.mark.parametrize("null", ["isotropic", "covariance", "rows"])
def test_untrained_dictionaries_find_nothing(null):
    tables = []
    for seed in range(12):
        x, present, _ = mixtures(seed, n=1000)
        train, test = x[:400], x[400:]
        untrained = ca.null_dictionary(
            train, null, n_atoms=64, k=3, seed=100 + seed
        )  # not the data's
        tables.append(
            ca.calibrate(untrained, present[400:, :12], test, per_concept=True, train=train)
        )
    assert pd.concat(tables).encoded.mean() > 0.95
    assert rarely(sum(table.found.any() for table in tables), len(tables))
    assert rarely((pd.concat(tables)[f"{null}_p"] <= 0.05).sum(), 12 * 12)


def test_shared_ranks_hold_the_error_rate_for_skewed_nulls():
    draw, false_shares, power = np.random.default_rng(0), [], []
    for _ in range(400):
        scores = 0.2 + draw.gamma(
            draw.uniform(1, 9, 30), draw.uniform(0.002, 0.02, 30), (3, 40, 2, 30)
        )
        scores[:2] -= 0.15  # two of the nulls are easy, which must not help
        observed = scores[2, 0] + 0.4 * (np.arange(30) < 3)
        passed = discoveries(against_nulls(observed, scores[:, 1:])[0].max(0))
        (
            false_shares.append(passed[3:].sum() / max(1, passed.sum())),
            power.append(passed[:3].mean()),
        )
    assert np.mean(false_shares) < 0.05 + 3 * np.std(false_shares) / 400**0.5
    assert np.mean(power) > 0.9


def test_planted_atoms_are_found_and_no_others():
    x, present, atoms = mixtures(1)
    others = mixtures(2)[2]
    half = torch.cat([atoms[:6], others[6:12], atoms[12:]])
    half_true = ca.as_dictionary(atoms=half, encode=lambda rows: (rows @ half.T - 0.5).relu())
    labels = pd.DataFrame(present[:, :12].numpy(), columns=[*"abcdefghijkl"])
    table = ca.calibrate(half_true, labels, x, per_concept=True)
    assert list(table.index) == [*"abcdefghijkl"] and table.encoded.all()
    assert table.encoded.dtype == table.found.dtype == "boolean"
    assert list(table.found) == [True] * 6 + [False] * 6
    assert list(table.best_atom[:6]) == [*range(6)]


def test_a_verdict_says_worse_where_it_is_so():
    x, present, _ = mixtures(1)
    noise = 0.02 * torch.randn(len(x), 64, generator=torch.Generator().manual_seed(0))
    x, atoms = torch.cat([x, noise], dim=1), torch.eye(96)[32:]
    blind = ca.as_dictionary(atoms=atoms, encode=lambda rows: (rows[:, 32:] - 0.03).relu())
    table = ca.calibrate(blind, present[:, :6], x, per_concept=True)
    assert (table.verdict == "encoded, not found: worse than all three nulls").all()
    assert (
        ca.calibrate(blind, present[:, :6], x).verdict["r2_held_out"]
        == "worse than all three nulls"
    )


def test_unknown_labels_are_left_out():
    x, present, _ = mixtures(3, n=4000)
    sae, labels = ca.fit_sae(x, n_atoms=64, k=3, steps=600), present[:, :3].float()
    hidden = torch.rand(labels.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    partial = labels.masked_fill(hidden, torch.nan)
    whole, half = (ca.calibrate(sae, y, x, per_concept=True) for y in (labels, partial))
    assert half.found.all()
    for column in ("probe", "observed", "correlation"):
        assert half[column].tolist() == pytest.approx(whole[column].tolist(), abs=0.06)
    whole, half = (ca.calibrate(sae, y, x).observed for y in (labels, partial))
    assert half["r2_held_out"] == pytest.approx(whole["r2_held_out"], abs=0.03) and half["r2"] > 0.7

    known = ~hidden[:, 0]  # with one concept, hiding rows is the same as dropping them
    dropped = ca.calibrate(sae, labels[known, :1], x[known]).observed
    masked = ca.calibrate(sae, partial[:, :1], x).observed
    assert masked["r2"] == pytest.approx(dropped["r2"], abs=1e-6)


def test_a_table_is_joined_to_both_splits():
    model, table = ca.digit_network(marked=True), ca.digit_concepts(marked=True)
    rows = ca.extract(model, ca.digits(marked=True), "mlp", spaces="activations")["activations"]
    train, test = rows.split("train"), rows.split("test")
    sae = ca.fit_sae(train, n_atoms=48, steps=200)
    found = ca.calibrate(
        sae, table.sample(frac=1, random_state=0), test, per_concept=True, train=train
    )
    pd.testing.assert_frame_equal(found, ca.calibrate(sae, table, rows, per_concept=True))
    assert list(found.encoded[:3]) == [True] * 3

    # One coin passes by luck one time in twenty, so the control is many of them.
    odds = 0.1 + 0.8 * rows.labels.numpy()[:, None] / 9
    coins = np.random.default_rng(0).random((len(rows), 100)) < odds
    p = encoded(rows.tensor(), coins, rows.labels.numpy()).encoded_p
    assert rarely((p <= 0.05).sum(), len(p)) and kstest(p, "uniform").pvalue > 0.001

    line, by_class = found.loc["painted dot"], test.labels.numpy()
    pair = pd.DataFrame({"code": sae.encode(test)[:, line.best_atom].numpy()})
    pair["label"] = table["painted dot"].to_numpy()[test.sample]
    within = pair - pair.groupby(by_class).transform("mean")
    assert line.correlation == pytest.approx(within.corr().iloc[0, 1], abs=1e-5)


@pytest.mark.parametrize("null", ["isotropic", "covariance", "rows"])
def test_a_draw_of_a_null_is_neither_better_nor_worse_than_that_null(null):
    """The draws share their products. Dictionaries that share none must rank evenly among them."""
    better, worse = [], []
    for seed in range(3):
        x, present, _ = mixtures(seed, n=1000)
        labels = present[:, :24].double().numpy()
        halves = [Labelled(as_rows(x[i::2]), labels[i::2], np.zeros(500, int)) for i in (0, 1)]
        tests = ConceptTests(*halves, [*map(str, range(24))], torch.device("cpu"), seed)
        draws = null_scores(tests, Nulls(halves[0].rows, tests.device), (256, 3))
        for other in range(100, 120):
            choice = tests.choose(ca.null_dictionary(x[::2], null, n_atoms=256, k=3, seed=other))
            alone = draws[[NULLS.index(null)]]
            better.append(against_nulls(choice.scores, alone)[0][0])
            worse.append(against_nulls(choice.scores, alone)[1][0])
    for p in map(np.array, (better, worse)):
        assert 0.02 < (p <= 0.05).mean() < 0.08
        assert rarely(sum(discoveries(line).any() for line in p), len(p))


def test_worse_is_rarely_said_of_a_dictionary_that_is_as_good_as_every_null():
    draw, said, power = np.random.default_rng(0), [], []
    encoded = pd.DataFrame({"encoded": pd.array([True] * 30), "reason": ""})
    for _ in range(150):
        shape, scale = draw.uniform(1, 9, 30), draw.uniform(0.002, 0.02, 30)
        scores = 0.7 - draw.gamma(shape, scale, (3, 40, 2, 30))  # with a long tail of poor draws
        for results, handicap in ((said, 0), (power, 0.5)):
            choice = Choice(
                np.zeros((30, 5), int), np.ones((30, 5)), scores[0, 0] - handicap, (9, 1)
            )
            results.append(
                verdict_table(encoded, choice, scores[:, 1:]).verdict.str.contains("worse")
            )
    assert rarely(np.any(said, axis=1).sum(), len(said)) and np.mean(power) > 0.95

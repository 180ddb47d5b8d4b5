"""Bottlenecks that learn from concept labels."""

import dataclasses
import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score

import centroid_affinity as ca
from centroid_affinity.concepts.supervised import CLASS_SPREAD
from centroid_affinity.core.rows import Samples, as_rows

KINDS = ["joint", "sequential", "independent", "stochastic", "posthoc"]
NAMES, CLASSES = ["wings", "stripes", "null"], [f"{n + 1:03d}.Kind_{n}" for n in range(8)]
BITS = torch.tensor([*itertools.product([0.0, 1.0], repeat=3)])
TABLE = pd.DataFrame(BITS.numpy(), index=CLASSES, columns=NAMES)
DIRECTIONS = torch.linalg.qr(torch.randn(12, 3, generator=torch.Generator().manual_seed(9)))[0].T


def planted(n, seed=0, noise=0.2):
    """Rows in class order. Each of three concepts moves them along its own direction."""
    labels = torch.arange(n) * 8 // n
    scatter = torch.randn(n, 12, generator=torch.Generator().manual_seed(seed))
    return BITS[labels] @ DIRECTIONS + noise * scatter, labels, BITS[labels]


def named(x, labels):
    paths = [f"{CLASSES[label]}/{n}.jpg" for n, label in enumerate(labels)]
    samples = Samples(paths, labels.tolist(), ["train"] * len(x), CLASSES)
    return dataclasses.replace(as_rows(x), _samples=samples)


def accuracy(cbm, x, labels):
    return float((cbm.predict(x) == labels).float().mean())


X, Y, C = planted(400)
NEW, TRUTH, NEW_C = planted(400, seed=1)


@pytest.fixture(scope="module", params=KINDS)
def cbm(request):
    return ca.fit_cbm(named(X, Y), Y, TABLE, request.param)


def test_finds_the_planted_concepts_and_classes(cbm):
    assert cbm.names == NAMES
    # 400 rows fix a direction only so well: as well as they let a logistic regression find it.
    probes = torch.tensor(np.vstack([LogisticRegression(C=100).fit(X, c).coef_ for c in C.T]))
    attainable = F.cosine_similarity(probes, DIRECTIONS).min()
    assert F.cosine_similarity(cbm.atoms, DIRECTIONS).min() >= attainable > 0.85
    assert accuracy(cbm, NEW, TRUTH) > 0.95
    assert ((cbm.encode(NEW) > 0.5) == NEW_C).float().mean() > 0.97


def test_saves_loads_and_aligns(cbm, tmp_path):
    again = ca.load(cbm.save(tmp_path))
    assert (again.kind, again.names) == (cbm.kind, cbm.names)
    assert torch.equal(again.predict_proba(NEW), cbm.predict_proba(NEW))
    assert torch.equal(again.explain(NEW).contributions, cbm.explain(NEW).contributions)
    assert ca.align(again, cbm, NEW).coverage > 0.98


def test_codes_do_not_depend_on_the_batch(cbm):
    assert torch.allclose(cbm.encode(NEW[:1]), cbm.encode(NEW)[:1], atol=1e-5)
    assert cbm.encode(NEW.double().numpy()).dtype == torch.float32


def test_true_concepts_give_the_true_class(cbm):
    assert torch.equal(cbm.predict(torch.zeros_like(NEW), NEW_C), TRUTH)
    assert torch.equal(cbm.predict(named(NEW, TRUTH), TABLE.iloc[::-1, ::-1]), TRUTH)
    assert torch.equal(cbm.predict_proba(NEW, NEW_C * torch.nan), cbm.predict_proba(NEW))
    assert (cbm.predict(NEW, {"wings": 1}) >= 4).float().mean() > 0.99


def shapley_values(cbm, row, label):
    """By the definition: the mean gain from each concept over every order of switching them on."""
    codes, gains = cbm.encode(row)[0], torch.zeros(len(cbm.names))

    def score(chosen):
        given = {n: codes[j] if j in chosen else cbm.mean_codes[j] for j, n in enumerate(cbm.names)}
        logits = cbm.predict_proba(row, given)[0].log()
        return logits[label] - logits.mean()

    for order in itertools.permutations(range(len(codes))):
        for place, concept in enumerate(order):
            gains[concept] += score(order[: place + 1]) - score(order[:place])
    return gains / math.factorial(len(codes))


def test_contributions_are_shapley_values(cbm):
    with torch.inference_mode():
        why = cbm.explain(NEW[:1], [5])
    assert torch.allclose(why.contributions[0], shapley_values(cbm, NEW[:1], 5), atol=1e-3)
    assert torch.allclose(why.contributions.sum(1) + why.rest, why.score, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_units_and_modes_change_nothing(kind):
    state, plain = torch.get_rng_state(), ca.fit_cbm(X, Y, C, kind, steps=30)
    assert torch.equal(torch.get_rng_state(), state)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(ca.fit_cbm(X, Y, C, kind, steps=30).atoms, plain.atoms)
    scaled = ca.fit_cbm(1e4 * X + 3e4, Y, C, kind, steps=30)
    assert torch.allclose(scaled.encode(1e4 * NEW + 3e4), plain.encode(NEW), atol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_missing_labels_are_not_taken_for_absent(kind):
    hidden = torch.rand(C.shape, generator=torch.Generator().manual_seed(2)) < 0.7
    cbm = ca.fit_cbm(X, Y, C.masked_fill(hidden, torch.nan), kind)
    assert cbm.encode(NEW)[NEW_C == 1].mean() > 0.75 and accuracy(cbm, NEW, TRUTH) > 0.9


def test_soft_labels_are_learned_as_probabilities():
    x = planted(4000, noise=1)[0]
    soft = (x @ DIRECTIONS.T - 0.5).sigmoid()
    cbm = ca.fit_cbm(x, soft.argmax(1), soft, "sequential")
    assert (cbm.encode(x) - soft).abs().mean() < 0.01


@pytest.mark.parametrize("kind", ["joint", "sequential"])
def test_a_concept_in_one_row_of_a_hundred_is_found(kind):
    def with_rare(seed):
        x, labels, concepts = planted(2000, seed)
        rare = (torch.arange(2000) % 100 == 0).float()[:, None]
        return torch.cat([x, rare + 0.2 * x[:, :1].roll(977)], 1), labels, concepts, rare

    (x, labels, concepts, rare), new = with_rare(0), with_rare(1)[0]
    cbm = ca.fit_cbm(x, labels, torch.cat([concepts, rare], 1), kind)
    assert roc_auc_score(rare[:, 0], cbm.encode(new)[:, 3]) > 0.98


def test_concepts_that_cannot_be_learned_are_named():
    table = torch.cat([C, torch.ones(400, 1), (torch.arange(400) < 2).float()[:, None]], 1)
    with pytest.warns(ca.CentroidAffinityWarning) as caught:
        assert ca.fit_cbm(X, Y, table, steps=5).encode(NEW).isfinite().all()
    flat, rare = (str(warning.message) for warning in caught)
    assert "'concept 3' never vary" in flat and "'concept 4' are present, or absent" in rare


def test_a_huge_column_does_not_hide_the_others():
    def spiked(x):
        return torch.cat([x, 1e3 * torch.randn(400, 1, generator=torch.manual_seed(0))], 1)

    assert accuracy(ca.fit_cbm(spiked(X), Y, C), spiked(NEW), TRUTH) > 0.95


def test_the_joint_class_layer_has_no_bias_unless_a_class_has_no_concept():
    assert not ca.fit_cbm(X[Y > 0], Y[Y > 0], C[Y > 0], steps=20).class_layer.bias.any()
    assert ca.fit_cbm(X, Y, C, steps=20).class_layer.bias.any()


def test_many_class_sorted_rows_are_streamed():
    x, labels, _ = planted(50_000, noise=0.4)
    rows, reads = named(x, labels), []

    def read(index):
        reads.append(len(index))
        return x[index]

    cbm = ca.fit_cbm(dataclasses.replace(rows, _read=read), labels, TABLE)
    assert max(reads) <= 4096
    new, truth, _ = planted(20_000, seed=1, noise=0.4)
    best = (torch.cdist(new, BITS @ DIRECTIONS).argmin(1) == truth).float().mean()
    assert accuracy(cbm, new, truth) > best - 0.01


def test_a_table_is_joined_by_name_in_any_order():
    rows = named(X, Y)
    by_file = pd.DataFrame(C.numpy(), [f"{n}.jpg" for n in range(400)], NAMES).sample(frac=1)
    by_class = TABLE.rename(index=lambda name: name[4:].replace("_", " ").lower()).iloc[::-1]
    expected = ca.fit_cbm(X, Y, C, steps=10).atoms
    for table in (by_file, by_class, by_class.astype(bool)):
        assert torch.equal(ca.fit_cbm(rows, Y, table, steps=10).atoms, expected)


def test_rows_that_match_nothing_and_classes_with_no_row_are_reported():
    with pytest.warns(ca.CentroidAffinityWarning) as caught:
        ca.fit_cbm(named(X, Y), Y, TABLE.rename(index={CLASSES[2]: "dodo"}), steps=5)
    stray, absent = (str(warning.message) for warning in caught)
    assert "'dodo'" in stray and CLASSES[2] in absent


def test_the_independent_class_layer_is_a_logistic_regression_on_the_truth():
    cbm, spread = ca.fit_cbm(X, Y, C, "independent", steps=1500), 0.5
    reference = LogisticRegression(C=CLASS_SPREAD**2 / 3, tol=1e-8)
    expected = reference.fit((C / spread).numpy(), Y).predict_proba((BITS / spread).numpy())
    assert np.allclose(cbm.predict_proba(X[:8], BITS), expected, atol=0.005)


def test_the_bank_of_means_is_a_mean_difference_with_gaussian_odds():
    x, labels, concepts = planted(2000, noise=0.7)
    x = x * torch.linspace(1, 30, 12)
    cbm = ca.fit_cbm(x, labels, concepts, "posthoc", bank="means", steps=5)
    has = concepts[:, 0] == 1
    difference = x[has].mean(0) - x[~has].mean(0)
    assert F.cosine_similarity(cbm.atoms[0], difference, dim=0) > 0.9999
    scores = (x @ difference)[:, None].numpy()
    expected = LinearDiscriminantAnalysis().fit(scores, has).predict_proba(scores)[:, 1]
    assert np.allclose(cbm.encode(x)[:, 0], expected, atol=0.005)


def test_a_given_bank_keeps_its_directions():
    bank = torch.cat([-DIRECTIONS, DIRECTIONS.flip(0)])
    alone = ca.fit_cbm(X, Y, None, "posthoc", bank=bank)
    assert torch.allclose(F.normalize(alone.atoms), bank, atol=1e-5)
    assert accuracy(alone, NEW, TRUTH) > 0.95
    labelled = ca.fit_cbm(X, Y, C, "posthoc", bank=alone, steps=5)
    assert torch.allclose(F.normalize(labelled.atoms), DIRECTIONS, atol=1e-5)


def test_the_residual_restores_a_missing_concept_and_is_saved(tmp_path):
    without, cbm = (ca.fit_cbm(X, Y, C[:, :2], "posthoc", residual=r) for r in (False, True))
    assert accuracy(without, NEW, TRUTH) < 0.65
    assert accuracy(ca.load(cbm.save(tmp_path)), NEW, TRUTH) > 0.9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "jiont"}, "Did you mean 'joint'"),
        ({"x": X * torch.nan}, "NaN or infinity in x"),
        ({"x": X * 0, "concepts": C}, "All rows of x are the same"),
        ({"labels": Y[:-1]}, r"labels must have shape \[400\]"),
        ({"labels": Y * 0}, "only one class"),
        ({"labels": Y - 1}, "class indices"),
        ({"labels": Y * 10**8}, "Number the classes"),
        ({"concepts": C[:-1]}, "399 rows, but x has 400"),
        ({"concepts": C * 100}, "Divide percentages"),
        ({"concepts": C * torch.nan}, "No concept varies"),
        ({"concepts": None}, "needs concepts"),
        ({"concepts": TABLE.rename(index=lambda name: f"x{name}")}, "No row .* matches"),
        ({"concepts": TABLE.reset_index()}, "belong in its index"),
        ({"concepts": TABLE.rename(index={CLASSES[0]: "kind 1"})}, "all mean '002.Kind_1'"),
        ({"concepts": TABLE.set_axis(["a", "a", "b"], axis=1)}, "same name"),
        ({"concept_weight": 0}, "concept_weight must be a positive"),
        ({"steps": 0}, "steps must be"),
        ({"residual": True}, "residual applies to the kind 'posthoc'"),
        ({"kind": "posthoc", "bank": "mean"}, "Did you mean 'means'"),
        ({"kind": "posthoc", "bank": torch.eye(3)}, "width 12"),
        ({"kind": "posthoc", "concepts": None}, "needs concepts"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ca.InputError, match=message):
        ca.fit_cbm(**{"x": named(X, Y), "labels": Y, "concepts": TABLE, **change})


@pytest.mark.parametrize(
    ("concepts", "message"),
    [
        ({"wing": 1}, "Did you mean 'wings'"),
        ({"wings": 2}, "between 0 and 1"),
        ({"wings": [1, 0]}, "one for each of 400 rows"),
        (C[:, :2], "2 columns, not 3"),
        (TABLE, "no class or file names"),
    ],
)
def test_bad_corrections(concepts, message):
    with pytest.raises(ca.InputError, match=message):
        ca.fit_cbm(named(X, Y), Y, TABLE, steps=1).predict(X, concepts)


def test_scores_leave_out_unknown_values():
    x, labels, concepts = planted(400, seed=1, noise=0.6)
    cbm, given = ca.fit_cbm(X, Y, C, steps=30), 0.1 + 0.6 * concepts
    given[::3, 0], given[:, 2] = torch.nan, 0
    scores, codes = ca.evaluate_cbm(cbm, x, labels, given), cbm.encode(x)
    for column, known in enumerate(~given.isnan().T[:2]):
        line, truth = scores.to_frame().iloc[column], concepts[known, column]
        guesses = codes[known, column]
        assert line.f1 == pytest.approx(f1_score(truth, guesses > 0.5))
        wins = guesses[truth == 1, None] > guesses[truth == 0]
        assert line.auc == pytest.approx(float(wins.double().mean()), abs=1e-4)
    assert scores.auc == pytest.approx(scores.to_frame().auc[:2].mean())
    assert scores.accuracy == pytest.approx(accuracy(cbm, x, labels))


def test_intervention_curves_against_correcting_by_hand():
    x, labels, truth = planted(4000, seed=1, noise=0.6)
    cbm = ca.fit_cbm(X, Y, C, "independent", steps=60)
    truth[::2, 0] = torch.nan

    def with_one(column):
        given = truth.where(torch.arange(3) == column[:, None], torch.nan)
        return float((cbm.predict(x, given) == labels).double().mean())

    doubt = cbm.uncertainty(x).masked_fill(truth.isnan(), -1)
    curve = ca.intervention_curve(cbm, x, labels, truth, "uncertainty").accuracy
    assert curve[1] == pytest.approx(with_one(doubt.argmax(1)), abs=1e-3)
    assert curve[3] == (cbm.predict(x, truth) == labels).double().mean() > curve[0]

    any_known = torch.multinomial(1.0 * ~truth.isnan(), 1, generator=torch.Generator())[:, 0]
    random = ca.intervention_curve(cbm, x, labels, truth, counts=[1]).accuracy[0]
    assert random == pytest.approx(with_one(any_known), abs=0.025) and random < curve[1] - 0.05
    for counts in (2, [], [4]):
        with pytest.raises(ca.InputError, match="counts must be a list"):
            ca.intervention_curve(cbm, x, labels, truth, counts=counts)

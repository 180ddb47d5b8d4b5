"""Classes mean the same in training and afterwards, however each data set numbers them."""

import dataclasses

import pandas as pd
import pytest
import torch
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import generator
from centroid_affinity.core.rows import Samples, as_rows

ANIMALS = ["cat", "dog", "émeu", "fox"]
TABLE = pd.DataFrame(torch.eye(4).numpy(), ANIMALS, ["purrs", "barks", "runs", "digs"])
WORDS = dict(zip(TABLE.columns, torch.eye(4), strict=True))
KINDS = ["joint", "sequential", "independent", "stochastic", "posthoc"]
WORD_KINDS = ["label_free", "splice", "clip_qda", "discover_then_name"]


def folder(animals, names=None, seed=1):
    """Twenty rows of each animal, numbered as a folder of only those would number them."""
    labels = torch.arange(len(animals)).repeat_interleave(20)
    x = torch.eye(4)[[ANIMALS.index(animal) for animal in animals]][labels]
    x += 0.05 * torch.randn(x.shape, generator=generator(seed))
    paths = [f"{n}.png" for n in range(len(x))]
    samples = Samples(paths, labels.tolist(), ["train"] * len(x), names or animals)
    return dataclasses.replace(as_rows(x), _samples=samples)


def fit(rows, labels, kind):
    if kind in KINDS:
        concepts = (as_rows(rows).tensor() > 0.5).float()
        return ca.fit_cbm(rows, labels, concepts[:, concepts.any(0)], kind, steps=60)
    options = {"sae": ca.fit_dictionary(rows, "pca", n_atoms=6)} if "name" in kind else {}
    return ca.fit_word_cbm(rows, labels, WORDS, kind, steps=60, **options)


TRAIN = folder(ANIMALS, seed=0)


@pytest.mark.parametrize("kind", KINDS + WORD_KINDS)
def test_a_folder_that_lacks_a_class_is_scored_by_name(kind, tmp_path):
    cbm = ca.load(fit(TRAIN, TRAIN.labels, kind).save(tmp_path))
    test = folder(["fox", "dog", "émeu"], ["fox", "Dog", "e\u0301meu"])
    assert ca.evaluate_cbm(cbm, test, test.labels).accuracy == 1
    assert cbm.classes_for(test) == [*test.classes, "cat"]
    for found in (cbm.predict(test), cbm.predict_proba(test).argmax(1), cbm.explain(test).labels):
        assert torch.equal(found, test.labels)
    as_trained = torch.tensor([3, 1, 2])[test.labels]
    assert torch.equal(cbm.predict(test.tensor()), as_trained)
    assert ca.evaluate_cbm(cbm, test, as_trained).accuracy == 1
    by_name, by_number = cbm.explain(test, test.labels), cbm.explain(test.tensor(), as_trained)
    assert torch.equal(by_name.contributions, by_number.contributions)


def test_corrections_are_scored_by_name():
    cbm, test = ca.fit_cbm(TRAIN, TRAIN.labels, TABLE, steps=60), folder(ANIMALS[1:])
    curve = ca.intervention_curve(cbm, test, test.labels, TABLE[1:])
    assert (curve.accuracy == 1).all()
    cats = cbm.predict(test, TABLE.iloc[0].to_dict())
    assert {cbm.classes_for(test)[label] for label in cats} == {"cat"}


@pytest.mark.parametrize("train", [folder(ANIMALS[1:]), TRAIN[TRAIN.labels > 0]])
def test_a_class_that_was_never_trained_is_a_mistake(train):
    cbm, test = fit(train, train.labels, "joint"), folder(ANIMALS)
    assert ca.evaluate_cbm(cbm, test, test.labels).accuracy == 0.75
    assert ca.probe_accuracy(train, train.labels, test, test.labels) == 0.75
    assert not cbm.predict_proba(test)[:, 0].any()
    with pytest.raises(ca.InputError, match="trained on no such class"):
        cbm.explain(test, test.labels)


def test_a_probe_matches_classes_by_name():
    test = folder(["fox", "dog"], ["FOX", "dog"])
    pca = ca.fit_dictionary(TRAIN, "pca", n_atoms=6)
    for dictionary in (None, pca):
        assert ca.probe_accuracy(TRAIN, TRAIN.labels, test, test.labels, dictionary=dictionary) == 1
    is_fox = TRAIN.labels == 3, test.labels == 0  # labels of the user's own are bare numbers
    assert ca.probe_accuracy(TRAIN, is_fox[0], test, is_fox[1]) == 1


def test_rows_with_no_class_in_common_are_predicted_but_not_scored():
    cbm, test = fit(TRAIN, TRAIN.labels, "joint"), folder(["fox"], ["unsorted"])
    assert (cbm.predict(test) == 3).all() and cbm.classes_for(test) == ANIMALS
    with pytest.raises(ca.InputError, match="Name them alike"):
        ca.evaluate_cbm(cbm, test, test.labels)
    with pytest.raises(ca.InputError, match="Name them alike"):
        ca.probe_accuracy(TRAIN, TRAIN.labels, test, test.labels)


@pytest.mark.parametrize("kind", KINDS + WORD_KINDS)
def test_three_labels_are_three_classes(kind, tmp_path):
    rows = folder(ANIMALS[:3])
    x, labels = rows.tensor(), torch.tensor([1, 500, 20000])[rows.labels]
    cbm, plain = ca.load(fit(x, labels, kind).save(tmp_path)), fit(x, rows.labels, kind)
    assert cbm.classes_for(x) == [1, 500, 20000]
    assert torch.equal(cbm.predict_proba(x), plain.predict_proba(x))
    assert torch.equal(cbm.predict(x), labels) and torch.equal(cbm.explain(x).labels, labels)
    assert ca.evaluate_cbm(cbm, x, labels).accuracy == ca.probe_accuracy(x, labels, x, labels) == 1


def numbered(numbers, seed=0):
    """Extracted rows whose data has these numbers as labels, and the user's own `y`."""
    y = torch.tensor(numbers).repeat(12)
    x = torch.eye(7)[y % 7] + 0.05 * torch.randn(len(y), 7, generator=generator(seed))
    return ca.extract(nn.Flatten(), (x, y), spaces="activations")["activations"], y


@pytest.mark.parametrize("numbers", [[1, 2, 3], [0, 2, 4], [1, 500, 200001]])
def test_the_users_numbers_are_the_labels(numbers, tmp_path):
    rows, y = numbered(numbers)
    assert torch.equal(rows.labels, y) and rows.classes == [*map(str, numbers)]
    assert [rows.classes[label] for label in y] == [*map(str, y.tolist())]
    table = pd.DataFrame(torch.eye(3).numpy(), numbers, [*"abc"])
    assert ca.vote_concepts(rows, table).to_numpy().tolist() == table.to_numpy().tolist()
    for train in (rows, rows.tensor()):
        cbm = ca.load(ca.fit_cbm(train, y, table, steps=60).save(tmp_path, overwrite=True))
        assert cbm.predict_proba(rows).shape == (36, 3)
        assert ca.evaluate_cbm(cbm, train, y, table).auc == 1
        for part in (numbers, numbers[1:], numbers[:2]):
            fresh, truth = numbered(part, seed=1)
            for test in (fresh, fresh.tensor()):
                assert torch.equal(cbm.predict(test), truth)
                columns = torch.tensor([*map(int, cbm.classes_for(test))])
                assert torch.equal(columns[cbm.predict_proba(test).argmax(1)], truth)
                assert ca.evaluate_cbm(cbm, test, fresh.labels).accuracy == 1
                assert ca.probe_accuracy(train, y, test, fresh.labels) == 1


def test_a_bottleneck_with_an_output_for_every_number_scores_fresh_rows():
    cbm = ca.ConceptBottleneck(7, [*"abcd"], n_classes=4).requires_grad_(False)
    cbm.concept_layer.weight.copy_(torch.eye(4, 7))
    cbm.class_layer.weight.copy_(torch.eye(4))
    rows, _ = numbered([1, 2, 3])
    assert ca.evaluate_cbm(cbm, rows, rows.labels).accuracy == 1


def test_numbers_match_folders_that_are_named_by_them():
    rows, y = numbered([1, 2, 3])
    samples = dataclasses.replace(rows.sample_table, labels=(y - 1).tolist(), classes=[*"123"])
    folders = dataclasses.replace(rows, _samples=samples)
    for train, test in [(rows, folders), (folders, rows)]:
        cbm = fit(train, train.labels, "joint")
        assert torch.equal(cbm.predict(test), test.labels)
        assert ca.probe_accuracy(train, train.labels, test, test.labels) == 1


def test_long_ids_are_never_mixed_with_labels():
    rows, y = numbered([1, 10**12 + 1])
    with pytest.raises(ca.InputError, match="rows' labels for both"):
        ca.probe_accuracy(rows, y, rows, rows.labels)
    with pytest.raises(ca.InputError, match="labels go up to"):
        fit(rows, y, "joint")


def test_only_a_bottleneck_lends_its_names_to_a_bank():
    bank = torch.eye(4).as_subclass(type("Named", (torch.Tensor,), {"names": (None, None)}))
    cbm = ca.fit_cbm(TRAIN, TRAIN.labels, None, "posthoc", bank=bank, steps=1)
    assert cbm.names == ["atom 0", "atom 1", "atom 2", "atom 3"]

"""Classes mean the same in training and afterwards, however each data set numbers them."""

import dataclasses

import pandas as pd
import pytest
import torch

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


def test_only_a_bottleneck_lends_its_names_to_a_bank():
    bank = torch.eye(4).as_subclass(type("Named", (torch.Tensor,), {"names": (None, None)}))
    cbm = ca.fit_cbm(TRAIN, TRAIN.labels, None, "posthoc", bank=bank, steps=1)
    assert cbm.names == ["atom 0", "atom 1", "atom 2", "atom 3"]

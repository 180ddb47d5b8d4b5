"""Bottlenecks from words, and the report that compares all variants."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import multivariate_normal
from sklearn.linear_model import Lasso
from sklearn.preprocessing import normalize
from test_bottlenecks import shapley_values

import centroid_affinity as ca
from centroid_affinity.core.rows import as_rows
from centroid_affinity.features.words import WordVectors

KINDS = ["label_free", "splice", "clip_qda", "discover_then_name"]
DRAW = torch.Generator().manual_seed(0)
MEANINGS = F.normalize(torch.randn(10, 16, generator=DRAW), dim=1)
TEXT_SIDE, IMAGE_SIDE = torch.randn(2, 16, generator=DRAW) / 4
VECTORS = {f"word {n}": meaning + TEXT_SIDE for n, meaning in enumerate(MEANINGS)}
PROJECTION = torch.randn(16, 20, generator=DRAW)
LABELS = torch.arange(600) % 4
SHARED = MEANINGS[LABELS] + IMAGE_SIDE + 0.1 * torch.randn(600, 16, generator=DRAW)
UNPROJECTED = SHARED @ torch.linalg.pinv(PROJECTION).T
SCORES = pd.DataFrame((8 * (SHARED - IMAGE_SIDE) @ MEANINGS.T - 4).sigmoid().numpy())
SCORES.columns = [*VECTORS]
ROUTES = {
    "vectors": (SHARED, VECTORS),
    "projected": (UNPROJECTED, WordVectors(VECTORS, "clip", PROJECTION)),
    "scores": (50 * SHARED.flip(1) + 7, SCORES[:400]),
}


def fit(route, kind, **options):
    x, words = ROUTES[route]
    if kind == "discover_then_name":
        options.setdefault("sae", ca.fit_sae(x[:400], n_atoms=8, k=1, steps=100))
    return ca.fit_word_cbm(x[:400], LABELS[:400], words, kind, steps=60, **options)


@pytest.mark.filterwarnings("ignore:The concepts")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KINDS)
def test_classifies_names_saves_and_aligns(route, kind, tmp_path):
    state, cbm, new = torch.get_rng_state(), fit(route, kind), ROUTES[route][0][400:]
    assert torch.equal(torch.get_rng_state(), state)
    codes, why = cbm.encode(new), cbm.explain(new)
    assert (why.labels == LABELS[400:]).float().mean() > 0.95
    assert (codes >= 0).all() and len(set(cbm.names)) == len(cbm.atoms) == codes.shape[1]
    assert torch.allclose(cbm.encode(new[:1]), codes[:1], atol=1e-3, rtol=1e-4)
    assert torch.allclose(why.contributions.sum(1) + why.rest, why.score, atol=1e-3, rtol=1e-3)
    if kind != "clip_qda":
        strongest = [codes[LABELS[400:] == n].mean(0).argmax() for n in range(4)]
        assert [cbm.names[n].split(" #")[0] for n in strongest] == [*VECTORS][:4]

    again = ca.load(cbm.save(tmp_path))
    assert (again.kind, again.names) == (kind, cbm.names)
    assert torch.equal(again.predict_proba(new), cbm.predict_proba(new))
    assert torch.equal(again(new), cbm(new))
    assert ca.align(again, cbm, new).coverage > 0.95


def test_label_free_codes_are_standardised_products_with_the_words():
    products = SHARED[:400] @ torch.stack([*VECTORS.values()]).T
    expected = ((products - products.mean(0)) / products.std(0, correction=0)).sigmoid()
    for route in ("vectors", "projected"):
        found = fit(route, "label_free").encode(ROUTES[route][0][:400])
        assert torch.allclose(found, expected, atol=1e-4)


def test_splice_is_a_positive_lasso_on_centred_unit_vectors():
    words, images = normalize(torch.stack([*VECTORS.values()])), normalize(SHARED)
    words, targets = normalize(words - words.mean(0)), normalize(images - images[:400].mean(0))
    lasso = Lasso(0.2 / 32, positive=True, fit_intercept=False, tol=1e-10, max_iter=10_000)
    expected = lasso.fit(words.T, targets[400:420].T).coef_
    for route in ("vectors", "projected"):
        found = fit(route, "splice", l1=0.2).encode(ROUTES[route][0][400:420])
        assert np.allclose(found, expected, atol=1e-3)


def test_qda_is_a_gaussian_per_class_on_the_words_principal_components():
    labels = LABELS[:400].clone()
    labels[0] = 5  # class 5 has one row, and class 4 has none
    cbm = ca.fit_word_cbm(SHARED[:400], labels, VECTORS, "clip_qda", n_components=3)
    words = normalize(torch.stack([*VECTORS.values()]))
    scores = SHARED.numpy() @ np.linalg.svd(words - words.mean(0))[2][:3].T
    groups = [scores[:400][labels == label] for label in (0, 1, 2, 3, 5)]
    scatters = [(group - group.mean(0)).T @ (group - group.mean(0)) for group in groups]
    densities = [
        len(g)
        * multivariate_normal(g.mean(0), (s + 3 * sum(scatters) / 400) / (len(g) + 3)).pdf(scores)
        for g, s in zip(groups, scatters, strict=True)
    ]
    found = cbm.predict_proba(SHARED)
    assert np.allclose(found.T, densities / sum(densities), atol=2e-3)
    assert cbm.classes_for(SHARED) == [0, 1, 2, 3, 5]
    assert cbm.explain(SHARED).contributions.isfinite().all()


def test_quadratic_contributions_are_shapley_values():
    x = SHARED + 0.5 * torch.randn(600, 16, generator=torch.Generator().manual_seed(1))
    cbm = ca.fit_word_cbm(x, LABELS, VECTORS, "clip_qda", n_components=2)
    expected = shapley_values(cbm, x[:1], 2)
    assert torch.allclose(cbm.explain(x[:1], [2]).contributions[0], expected, atol=1e-3)


def test_any_dictionary_can_be_named(tmp_path):
    given = ca.as_dictionary(atoms=MEANINGS, encode=lambda x: (x @ MEANINGS.T).relu())
    cbm = fit("vectors", "discover_then_name", sae=given)
    assert cbm.names == [*VECTORS] and torch.equal(cbm.encode(SHARED), given.encode(SHARED))
    with pytest.raises(ca.InputError, match="code is never saved"):
        cbm.save(tmp_path)


def test_words_of_another_model_or_space_are_caught():
    words = WordVectors(VECTORS, "google/siglip", None)

    def rows(model, space):
        return dataclasses.replace(as_rows(SHARED), source={"model": model, "space": space})

    with pytest.warns(ca.CentroidAffinityWarning, match="x comes from 'dino'"):
        ca.fit_word_cbm(rows("dino", "embedding"), LABELS, words, steps=1)
    with pytest.raises(ca.InputError, match="x holds centroids"):
        ca.fit_word_cbm(rows("siglip", "centroids"), LABELS, words)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "spice"}, "Did you mean 'splice'"),
        ({"words": ["snow"]}, "from embed_words"),
        ({"words": {}}, "one or more vectors"),
        ({"words": {"a": torch.ones(16), "b": torch.ones(3)}}, "all of one length"),
        ({"words": {"a": torch.zeros(16)}}, "none all zeros"),
        ({"words": {"a": torch.ones(16) * torch.nan}}, "NaN or infinity in words"),
        ({"words": {"a": torch.ones(3)}}, "the words need 3"),
        ({"words": SCORES - 0.5}, "between 0 and 1"),
        ({"words": {"a": torch.ones(16)}, "kind": "splice"}, "at least two"),
        ({"l1": 0.1}, "l1 applies to the kind 'splice'"),
        ({"l1": 5, "kind": "splice"}, "no word enters"),
        ({"n_components": 10, "kind": "clip_qda"}, "have 9 principal components"),
        ({"sae": MEANINGS, "kind": "discover_then_name"}, "sae must be a dictionary"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ca.CentroidAffinityError, match=message):
        ca.fit_word_cbm(**{"x": SHARED, "labels": LABELS, "words": VECTORS, **change})


def test_strengths_are_not_scored_as_probabilities():
    cbm, truth = fit("vectors", "splice"), SCORES.to_numpy()
    assert ca.evaluate_cbm(cbm, SHARED, LABELS).accuracy > 0.95
    for measure in (ca.evaluate_cbm, ca.intervention_curve):
        with pytest.raises(ca.InputError, match="strengths, not probabilities"):
            measure(cbm, SHARED, LABELS, truth)


@pytest.mark.filterwarnings("ignore:The concepts")
def test_the_report_with_a_table_and_words(tiny_clip, photos, tmp_path):
    (tmp_path / "words.txt").write_text("snow\nnull\na red ball\n")
    (tmp_path / "table.csv").write_text("class,<b>warm,$leafy$\nred,1,0\ngreen,0,1\nblue,0,0\n")
    files = {"words": tmp_path / "words.txt", "concepts": tmp_path / "table.csv"}
    given = {"model": tiny_clip, "word_model": tiny_clip, "data": photos, **files}
    options = {"space": "activations", "steps": 40, **{k: str(v) for k, v in given.items()}}
    ca.run_report("bottlenecks", tmp_path / "out", options)

    variants = json.loads((tmp_path / "out/metrics.json").read_text())["metrics"]["variants"]
    page = (tmp_path / "out/bottlenecks.html").read_text("utf-8")
    assert len(variants) == 10 and variants["independent"]["all_corrected"] == 1
    assert page.count("data:image/jpeg") == 10
    assert "model-labelled by tiny-clip" in page and "&lt;b&gt;warm" in page
    assert ca.load(tmp_path / "out/cbm-splice").names == ["snow", "null", "a red ball"]


def test_a_models_own_words_are_used_as_vectors(tiny_clip, photos):
    with pytest.raises(ca.InputError, match="Give concepts"):
        ca.experiments.bottlenecks(tiny_clip, photos)
    words = ["snow", "grass", "a red ball"]
    study = ca.experiments.bottlenecks(
        tiny_clip, photos, words=words, word_model=tiny_clip, steps=40
    )
    vectors = ca.embed_words(words, tiny_clip, precision="auto")
    expected = torch.stack([*vectors.values()]) @ vectors.projection
    assert F.cosine_similarity(study["label_free"].atoms, expected).min() > 0.999
    assert "only words" in ca.pages.bottlenecks_claims(study).markup
    assert "no true concepts" in ca.pages.bottlenecks_curves(study).markup

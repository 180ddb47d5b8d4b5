"""k-means, PCA, NMF and archetypes: what every dictionary promises, and scikit-learn's results."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.optimize import minimize
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, PCA
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator

import centroid_affinity as ca
from centroid_affinity.dictionaries import classical

KINDS = ["kmeans", "pca", "nmf", "archetypes"]


def blends(n, seed):
    corners = np.random.default_rng(0).random((6, 10)) ** 2
    draw = np.random.default_rng(seed)
    x = draw.dirichlet([0.3] * 6, n) @ corners + 0.02 * draw.random((n, 10))
    return torch.from_numpy(x).float()


TRAIN, TEST = blends(300, 1), blends(100, 2)


@pytest.fixture(scope="module")
def fits():
    return {kind: ca.fit_dictionary(TRAIN, kind, n_atoms=6) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_codes_are_non_negative_and_ignore_the_batch(fits, kind):
    codes = fits[kind].encode(TEST)
    assert codes.dtype == torch.float32 and codes.min() >= 0 and codes.any(1).all()
    alone = torch.cat([fits[kind].encode(row[None]) for row in TEST[:20]])
    beside = fits[kind].encode(torch.cat([torch.full((1, 10), 1e6), TEST]))[1:]
    torch.testing.assert_close(alone, codes[:20])
    torch.testing.assert_close(beside, codes)


def test_codes_are_the_same_in_a_new_process(fits, tmp_path):
    for kind, dictionary in fits.items():
        dictionary.save(tmp_path / kind)
    save_file({"x": TEST}, tmp_path / "x")
    script = f"""
import centroid_affinity as ca
from safetensors.torch import load_file, save_file
save_file({{kind: ca.load(kind).encode(load_file("x")["x"]) for kind in {KINDS}}}, "codes")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = {kind: dictionary.encode(TEST) for kind, dictionary in fits.items()}
    torch.testing.assert_close(load_file(tmp_path / "codes"), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_same_seed_same_atoms_and_no_global_state(fits, kind):
    ours, numpys = torch.get_rng_state(), np.random.get_state()[1].copy()
    assert torch.equal(ca.fit_dictionary(TRAIN.numpy(), kind, n_atoms=6).atoms, fits[kind].atoms)
    assert torch.equal(torch.get_rng_state(), ours) and (np.random.get_state()[1] == numpys).all()


@pytest.mark.parametrize("kind", KINDS)
def test_units_do_not_matter(fits, kind):
    shift = 0 if kind == "nmf" else 1e5
    moved = ca.fit_dictionary(1000 * TRAIN + shift, kind, n_atoms=6)
    found = ca.evaluate(moved, 1000 * TEST + shift).explained_variance
    assert found == pytest.approx(ca.evaluate(fits[kind], TEST).explained_variance, abs=0.005)


def test_against_scikit_learn(fits):
    train, test = TRAIN.double().numpy(), TEST.double().numpy()
    pca, kmeans = PCA(3).fit(train), KMeans(6, n_init=3, random_state=0).fit(train)
    nmf = NMF(6, max_iter=5000, random_state=0).fit(train)
    assert np.allclose(fits["pca"](TEST), pca.inverse_transform(pca.transform(test)), atol=1e-5)
    assert np.allclose(fits["kmeans"](TEST), kmeans.cluster_centers_[kmeans.predict(test)])
    theirs = r2_score(test, nmf.transform(test) @ nmf.components_, multioutput="variance_weighted")
    assert ca.evaluate(fits["nmf"], TEST).explained_variance > theirs - 0.005


def test_archetypes_codes_are_the_nearest_blend(fits):
    atoms, outside = fits["archetypes"].atoms.double().numpy(), 1.5 * TEST[:5]
    on_simplex = {
        "bounds": [(0, 1)] * 6,
        "constraints": {"type": "eq", "fun": lambda z: z.sum() - 1},
    }
    for row, code in zip(outside.numpy(), fits["archetypes"].encode(outside), strict=True):
        best = minimize(
            lambda z, x: np.square(z @ atoms - x).sum(),
            np.ones(6) / 6,
            (row,),
            tol=1e-14,
            **on_simplex,
        )
        assert np.allclose(code, best.x, atol=1e-4)


@pytest.mark.parametrize("kind", ["kmeans", "nmf"])
def test_a_class_sorted_table_too_large_to_load(fits, kind, monkeypatch):
    x = blends(3000, 3)
    x = x[fits["kmeans"].encode(x).argmax(1).argsort()]
    whole = ca.evaluate(ca.fit_dictionary(x, kind, n_atoms=6), TEST).explained_variance
    monkeypatch.setattr(classical, "_IN_MEMORY", 3000)
    streamed = ca.evaluate(ca.fit_dictionary(x, kind, n_atoms=6), TEST).explained_variance
    assert streamed > whole - 0.02


@pytest.mark.parametrize(
    ("x", "kind", "n_atoms", "message"),
    [
        (TRAIN - 0.5, "nmf", 4, "after a ReLU"),
        (TRAIN, "pca", 5, "must be even"),
        (TRAIN, "pca", 22, "at most 20"),
        (TRAIN[:3], "archetypes", 4, "only 3 rows"),
        (TRAIN[:3].repeat(5, 1), "kmeans", 4, "3 distinct rows"),
        (torch.ones(9, 3), "kmeans", 2, "nothing to learn"),
        (TRAIN, "topk", 4, "Use fit_sae"),
        (TRAIN, "k-means", 4, "Did you mean 'kmeans'"),
        (TRAIN, "nmf", 0, "n_atoms must be"),
        (TRAIN / 0, "nmf", 2, "NaN or infinity"),
    ],
)
def test_refusals(x, kind, n_atoms, message):
    with pytest.raises(ca.InputError, match=message):
        ca.fit_dictionary(x, kind, n_atoms=n_atoms)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"kind": "pca", "n_atoms": 2}, {"steps": 2, "device": "cpu"}])
def test_the_transformer_passes_scikit_learns_own_checks(options):
    check_estimator(ca.as_transformer(**options))


def test_the_transformer_is_its_dictionary(fits):
    transformer = ca.as_transformer("archetypes", n_atoms=6, sparse=True)
    with pytest.raises(NotFittedError):
        transformer.transform(TEST)
    codes = transformer.fit(TRAIN).transform(TEST.numpy())
    assert np.array_equal(codes.toarray(), fits["archetypes"].encode(TEST))
    assert np.allclose(transformer.inverse_transform(codes), fits["archetypes"](TEST))
    kept = ca.as_transformer(fits["nmf"]).fit(TEST)
    assert np.array_equal(kept.components_, fits["nmf"].atoms)


def test_a_grid_search_scores_explained_variance():
    search = GridSearchCV(ca.as_transformer("pca"), {"n_atoms": [2, 10, 4]}, cv=2).fit(
        TRAIN.numpy()
    )
    assert search.best_params_ == {"n_atoms": 10}
    for options, message in [
        ({"atoms": 4}, "Did you mean 'n_atoms'"),
        ({"kind": "nmf"}, "needs n_atoms"),
    ]:
        with pytest.raises(ca.InputError, match=message):
            ca.as_transformer(**options).fit(TRAIN)

"""The comparison of the families: what chooses the sizes, what the scores are, and its cache."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import centroid_affinity as ca
from centroid_affinity.core.devices import generator
from centroid_affinity.experiments import families_experiment

SMALL = {"kinds": ["topk", "nmf"], "n_atoms": [8, 24], "ks": [2], "steps": 150, "draws": 3}
DRAW = generator(7)
PRESENT = (torch.rand(900, 12, generator=DRAW) < 0.15).float()
X = PRESENT @ torch.randn(12, 20, generator=DRAW) + 0.05 * torch.randn(900, 20, generator=DRAW)
NAMES = [f"train/{n}" for n in range(600)] + [f"test/{n}" for n in range(300)]
CONCEPTS = pd.DataFrame(PRESENT.numpy(), NAMES, [f"thing {n}" for n in range(12)])


def race(x=X, **options):
    parts = {"train": x[:600], "test": x[600:]}
    data = {
        name: TensorDataset(rows, torch.zeros(len(rows)).long()) for name, rows in parts.items()
    }
    return ca.experiments.families(nn.Flatten(), data, CONCEPTS, **SMALL | options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return race(cache=cache), cache


def test_planted_things_are_found_better_than_by_random_rows(run):
    first = run[0].table.iloc[0]
    assert (first.kind, first.n_atoms) == ("topk", 24) and first.best_atom_correlation_lead_low > 0
    assert "With one atom, TopK beats" in ca.pages.families_summary(run[0]).markup


def test_a_score_is_the_best_training_atoms_held_out_correlation(run):
    def correlations(sae, part):
        return (
            torch.cat([PRESENT[part], sae.encode(X[part])], 1).T.corrcoef()[12:, :12].nan_to_num()
        )

    scores = []
    for seed in range(3):
        sae = ca.fit_sae(X[:600], n_atoms=24, k=2, steps=150, seed=seed)
        best = correlations(sae, slice(600)).argmax(0)
        scores.append(correlations(sae, slice(600, None))[best, range(12)].mean())
    assert run[0].table.best_atom_correlation[0] == pytest.approx(np.mean(scores), abs=2e-3)


def test_each_null_has_the_dictionarys_size_and_measured_sparsity(run, monkeypatch):
    sizes, draw = set(), families_experiment.null_dictionary

    def watched(rows, kind, **size):
        sizes.update([(size["n_atoms"], size["k"])] * (kind == "covariance"))
        return draw(rows, kind, **size)

    monkeypatch.setattr(families_experiment, "null_dictionary", watched)
    pca = race(kinds=["pca"]).table.set_index("kind").loc["pca"]
    assert pca.active_atoms == pca.n_atoms / 2 and (pca.n_atoms, pca.active_atoms) in sizes


def test_held_out_samples_choose_nothing(run):
    scrambled = race(torch.cat([X[:600], X[600:].flip(0)]))
    pd.testing.assert_frame_equal(scrambled.trials, run[0].trials)
    assert list(scrambled.table.kind) == list(run[0].table.kind)
    assert scrambled.table.cone_correlation.abs().max() < 0.1
    assert not (scrambled.table.cone_correlation_lead_low > 0).any()


def test_a_second_run_learns_nothing(run, monkeypatch):
    for name in ("fit_sae", "fit_dictionary", "null_dictionary"):
        monkeypatch.delattr(families_experiment, name)
    pd.testing.assert_frame_equal(race(cache=run[1]).table, run[0].table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": ["top_k"]}, "Did you mean 'topk'"),
        ({"kinds": []}, "kinds is empty"),
        ({"ks": [7]}, "Lower k or add atoms"),
        ({"n_atoms": [0]}, "each of n_atoms"),
        ({"draws": 1}, "draws must be"),
        ({"space": ["inputs", "centroids"]}, "one space"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ca.InputError, match=message):
        race(**options)


def test_the_report(tmp_path):
    small = {"kinds": "matryoshka,kmeans", "n_atoms": "16", "ks": "2", "steps": 30, "draws": 3}
    page = ca.run_report("families", tmp_path, small).read_text("utf-8")
    table = pd.read_csv(tmp_path / "families.csv")
    assert set(table.kind) == {"matryoshka", "kmeans", "rows"}
    assert all(f"{score:.3f}" in page for score in table.cone_correlation)
    assert len(json.loads((tmp_path / "metrics.json").read_text())["metrics"]["families"]) == 3

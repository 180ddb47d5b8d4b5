"""`calibrate` on planted data, where the truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom, median_abs_deviation

import centroid_affinity as ca
from centroid_affinity.cones.calibration import by_metric
from centroid_affinity.cones.nulls import NULLS


def planted(n, n_atoms=128, width=64, seed=11):
    draw = torch.Generator().manual_seed(seed)
    atoms = torch.nn.functional.normalize(torch.randn(n_atoms, width, generator=draw))
    chosen = torch.rand(n, n_atoms, generator=draw).topk(3).indices
    amounts = torch.zeros(n, n_atoms).scatter_(1, chosen, 0.5 + torch.rand(n, 3, generator=draw))
    return atoms, amounts, 0.01 * torch.randn(n, width, generator=draw)


@pytest.mark.parametrize("width", [64, 128])
def test_a_dictionary_that_holds_the_concepts_beats_the_nulls(width):
    atoms, amounts, noise = planted(10_000, width=width)
    (train, test), present = (amounts @ atoms + noise).split(8500), (amounts[:, :10] > 0).float()
    cbm = ca.fit_cbm(train, present[:8500, 0], present[:8500])
    sae = ca.fit_sae(train, n_atoms=160, k=3, steps=800)
    table = ca.calibrate(sae, cbm, test, basis="patterns", train=train)
    assert table.index[0] == "r2_held_out"
    assert list(table.columns[:4]) == ["observed", "isotropic", "covariance", "rows"]
    assert table.verdict["r2_held_out"] == "on the bottleneck's outputs: beats all three nulls"
    beats = "on the bottleneck's directions: beats all three nulls"
    assert table.verdict["coverage_at_1"] == table.verdict["coverage_at_5"] == beats
    if 2 * width > 160:
        assert table.isotropic_p["residual"] == table.covariance_p["residual"] == 0.05
    else:  # so many random atoms fill the space (Wendel's theorem), and leave nothing to beat
        assert table.isotropic["residual"] < 0.2
    raw = ca.align(sae, cbm, test, basis="patterns").to_dict()
    assert table.observed[list(raw)].to_dict() == pytest.approx(raw)


def test_the_table_of_concepts_finds_which_are_held():
    atoms, amounts, noise = planted(12_000)
    test, labels = (amounts @ atoms + noise)[9000:], (amounts[9000:, :20] > 0).float()
    held = torch.arange(128) % 2 == 0
    held[20:] = True
    sae = ca.fit_sae(((amounts * held) @ atoms + noise)[:9000], n_atoms=160, k=3, steps=800)
    table = ca.calibrate(sae, labels, test, per_concept=True)
    found = table.found.to_numpy(bool)
    # An atom may also fire for a concept that training never saw, and so not be found. That holds
    # the power below 1 here, where test_verdicts.py has clean atoms.
    assert found[::2].mean() >= 0.8 and not found[1::2].any()
    assert table.correlation[::2].min() ** 2 > table.correlation[1::2].max() ** 2 + 0.3
    assert ((sae.atoms[table.best_atom[::2].tolist()] * atoms[:20:2]).sum(1) > 0.9).all()


@pytest.mark.filterwarnings("ignore::centroid_affinity.CentroidAffinityWarning")
@pytest.mark.parametrize("null", ["isotropic", "covariance", "rows"])
def test_a_draw_from_a_null_rarely_beats_it(null):
    def p_value(trial):
        atoms, amounts, noise = planted(150, n_atoms=12, width=8, seed=1000 + trial)
        x = (amounts @ atoms + noise) * torch.linspace(0.2, 2, 8)
        draw = ca.null_dictionary(x, null, n_atoms=12, k=2, seed=trial)
        return ca.calibrate(draw, amounts[:, :4] > 0, x, seed=trial)[f"{null}_p"]["r2_held_out"]

    trials = 80
    p = torch.tensor([p_value(trial) for trial in range(trials)])
    assert (p <= 0.05).sum() <= binom.ppf(0.99, trials, 0.05)
    assert abs(p.mean() - 0.525) < 3 * 0.29 / trials**0.5  # every rank is equally likely


def test_one_wild_draw_does_not_make_a_null_look_weak():
    draws = pd.DataFrame({"r2_held_out": [-300, *np.linspace(0.8, 0.9, 18)]})
    line = by_metric({"r2_held_out": 0.85}, dict.fromkeys(NULLS, draws), None).iloc[0]
    assert line.covariance == pytest.approx(np.median(draws))
    assert line.covariance_sd == pytest.approx(median_abs_deviation(draws, scale="normal")[0], 1e-4)


def test_too_few_draws_for_the_test_are_refused():
    x = planted(50)[2]
    null = ca.null_dictionary(x, n_atoms=8, k=2)
    with pytest.raises(ca.InputError, match="at least 19"):
        ca.calibrate(null, null, x, draws=5)
    with pytest.raises(ca.InputError, match=r"shape \[50, concepts\]"):
        ca.calibrate(null, torch.ones(49, 2), x)

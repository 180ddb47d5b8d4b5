"""The heavy ball against its formula and scikit-learn, and the solver where the ball fails."""

import warnings

import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso

import centroid_affinity as ca
from centroid_affinity.cones import momentum

STEP_TYPES = [torch.float32, torch.bfloat16]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def crowded(n_atoms, width, power=0.4, seed=0):
    draw, spectrum = np.random.default_rng(seed), np.arange(1.0, width + 1) ** -power
    return [unit(draw.normal(size=(n, width)) * spectrum) for n in (n_atoms, 6)]


def lassos_mixtures(atoms, targets, l1):
    lasso = Lasso(l1 / (2 * atoms.shape[1]), positive=True, fit_intercept=False)
    return lasso.set_params(tol=1e-11, max_iter=500_000).fit(atoms.T, targets.T).coef_ @ atoms


def by_the_formula(atoms, v, l1, iterations):
    c, d = atoms.shape
    shared = 0.9 * np.linalg.inv(np.eye(d) + 4.5 * d / c * atoms.T @ atoms)
    tau = 0.7 / np.mean([a @ shared @ a for a in atoms])
    own = shared - 0.58 * np.outer(shared @ v, shared @ v) / (v @ shared @ v)
    alpha, gain, (r, z, old_z, move) = np.zeros(c), 0.6, np.zeros((4, d))
    for turn in range(iterations):
        full = own @ (v - r - z - 0.12 * (z - old_z))
        if turn % 3 == 2:
            gain = min(1, gain * (0.7 if full @ move < -0.4 * full @ full else 1.2))
        r = r + (move := gain * full)
        alpha = (alpha - tau * (l1 / 2 - atoms @ r)).clip(min=0)
        old_z, z = z, alpha @ atoms
    return alpha


def test_iterates_are_those_of_the_formula():
    atoms, targets = crowded(640, 64)
    d, v, alpha = torch.tensor(atoms), torch.tensor(targets), torch.zeros(6, 640).double()
    slope = momentum._Slope(d, 0.02, 6)
    ball, everything = momentum._Ball.released(v, slope.even_out), torch.full((6,), torch.inf)
    for _ in range(3):
        slope.roll(ball, alpha, slope.gradient(v - alpha @ d - ball.lag), 9, everything)
        ball = ball[torch.arange(6)]  # as when other targets finish
    expected = np.stack([by_the_formula(atoms, target, 0.02, 27) for target in targets])
    assert expected.any(1).all() and abs(alpha.numpy() - expected).max() < 1e-10


@pytest.mark.parametrize("step_type", STEP_TYPES)
@pytest.mark.parametrize("seed", range(3))
def test_the_ball_alone_finds_lassos_solution_with_few_atoms_in_play(monkeypatch, step_type, seed):
    monkeypatch.setattr(momentum, "step_type", lambda atoms: step_type)
    monkeypatch.setattr(momentum, "goes_on", lambda done, *_: done < 1000)  # nothing to hand on to
    patterns, plain, rounds, check = [], momentum.Pattern, [], momentum._violation
    monkeypatch.setattr(momentum, "_violation", lambda *parts: rounds.append(1) or check(*parts))
    monkeypatch.setattr(momentum, "Pattern", lambda *parts: patterns.append(1) or plain(*parts))
    atoms, targets = crowded(1536, 128, seed=seed)
    d, v = torch.tensor(atoms).float(), torch.tensor(targets).float()
    alpha, violation = momentum.roll(d, v, 0.03, 1e-5)
    assert patterns == rounds and violation.max() <= 1e-5 and alpha.min() == 0
    assert abs(alpha.numpy() @ atoms - lassos_mixtures(atoms, targets, 0.03)).max() < 1e-4


@pytest.mark.parametrize("step_type", STEP_TYPES)
def test_leaving_atoms_out_does_not_unsettle_the_ball_where_they_are_many(monkeypatch, step_type):
    monkeypatch.setattr(momentum, "step_type", lambda atoms: step_type)
    d, v = (torch.tensor(part).float() for part in crowded(6144, 192, power=0.25))
    assert momentum.roll(d, v, 0.02, 1e-5)[1].max() < momentum.CIRCLING


def test_a_target_that_the_ball_calls_finished_meets_the_kkt_conditions():
    atoms, targets = crowded(1536, 128)
    for tolerance in 10 ** np.linspace(-6, -2, 17):
        alpha, reached = momentum.roll(torch.tensor(atoms), torch.tensor(targets), 0.03, tolerance)
        gradient = 2 * (alpha.numpy() @ atoms - targets) @ atoms.T + 0.03
        violation = abs(np.minimum(alpha.numpy(), gradient)).max(1)
        assert violation.max() <= tolerance and abs(violation - reached.numpy()).max() < 1e-12


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sampler_gives_the_dense_products_entries_each_time(dtype):
    draw = torch.Generator().manual_seed(0)
    atoms, chosen = torch.randn(30, 7, generator=draw), torch.rand(5, 30, generator=draw) < 0.2
    sample = momentum.Pattern(*chosen.nonzero().T, 5, 30).sampler(atoms.to(dtype))
    sample(torch.full((5, 7), torch.nan, dtype=dtype))  # a diverged step must leave no trace
    for x in torch.randn(2, 5, 7, generator=draw):
        assert torch.allclose(sample(x.to(dtype)).float(), (x @ atoms.T)[chosen], atol=1e-5)


@pytest.mark.parametrize("step_type", STEP_TYPES)
@pytest.mark.parametrize("kind", ["repeated", "nearly flat", "tiny l1"])
def test_the_solver_recovers_where_the_ball_fails(monkeypatch, kind, step_type):
    monkeypatch.setattr(momentum, "step_type", lambda atoms: step_type)
    atoms, targets = crowded(1600, 32, power=1.5 if kind == "nearly flat" else 0.4)
    atoms = np.tile(atoms[:40], (40, 1)) if kind == "repeated" else atoms
    l1 = 1e-3 if kind == "tiny l1" else 0.01
    d, v = torch.tensor(atoms).float(), torch.tensor(targets).float()
    assert momentum.suits_the_ball(d, l1)
    assert not (momentum.roll(d, v, l1, 1e-5)[1] < momentum.CIRCLING).all()
    fit = ca.cone_fit(d, v, l1=l1)
    alpha = fit.coefficients.double().numpy()
    gradient = 2 * (alpha @ atoms - targets) @ atoms.T + l1
    assert fit.converged and alpha.min() >= 0 and abs(np.minimum(alpha, gradient)).max() < 1.1e-5


def test_sparse_steps_leave_the_users_warnings_alone():
    atoms, targets = crowded(640, 64)
    ca.cone_fit(atoms, targets, l1=0.03)
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(3):
            warnings.warn("once is enough", stacklevel=1)
            momentum.roll(torch.tensor(atoms), torch.tensor(targets), 0.03, 1e-5)
    assert len(shown) == 1


def test_atoms_that_are_all_zero_cover_nothing():
    fit = ca.cone_fit(torch.zeros(40, 3), torch.eye(3))
    assert fit.converged and fit.coverage == 0 and not fit.coefficients.any()


@pytest.mark.parametrize("power", [0, 0.3, 0.7, 2])
def test_atoms_suit_the_ball_unless_one_direction_is_crowded(power):
    atoms, _ = crowded(2048, 256, power)
    share = np.linalg.svd(atoms, compute_uv=False)[0] ** 2 / 8
    assert (share < 50) == (power < 0.5) == momentum.suits_the_ball(torch.tensor(atoms), 0.01)


def test_targets_that_circle_do_not_stop_those_that_settle(monkeypatch):
    monkeypatch.setattr(momentum, "goes_on", lambda done, *_: done < 1000)
    plain = momentum._violation

    def four_never_settle(*parts):
        violation = plain(*parts)
        if len(violation) == 6:
            violation[:4] = 0.1
        return violation

    monkeypatch.setattr(momentum, "_violation", four_never_settle)
    atoms, targets = map(torch.tensor, crowded(1536, 128))
    _, violation = momentum.roll(atoms, targets, 0.03, 1e-10)
    assert (violation[:4] > momentum.CIRCLING).all() and violation[4:].max() <= 1e-10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_penalty_that_leaves_no_atom_in_play_gives_zeros(dtype):
    atoms, targets = (torch.tensor(part, dtype=dtype) for part in crowded(40, 3))
    fit = ca.cone_fit(atoms, targets, l1=3)
    assert fit.converged and not fit.coefficients.any()

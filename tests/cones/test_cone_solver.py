"""The cone solver and the measures built on it, against scikit-learn, SciPy and brute force."""

import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from sklearn.linear_model import Lasso

import centroid_affinity as ca
from centroid_affinity.cones import admm, solver


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def random_problem(seed):
    """Atoms of a random shape. Every other problem has them crowded into a few directions."""
    draw = np.random.default_rng(seed)
    c, d = draw.integers(1, 90), draw.integers(2, 40)
    spectrum = 0.7 ** np.arange(d) if seed % 2 else np.ones(d)
    atoms = draw.normal(size=(c, d)) * spectrum
    atoms[-1] = atoms[0]
    return unit(atoms), unit(draw.normal(size=(5, d)) * spectrum)


def objective(alpha, atoms, targets, l1):
    return ((targets - alpha @ atoms) ** 2).sum(1) + l1 * alpha.sum(1)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("l1", [0.001, 0.01, 0.3])
@pytest.mark.parametrize("seed", range(8))
def test_objective_is_as_low_as_lassos(seed, l1):
    atoms, targets = random_problem(seed)
    lasso = Lasso(l1 / (2 * atoms.shape[1]), positive=True, fit_intercept=False)
    lasso.set_params(tol=1e-12, max_iter=200_000).fit(atoms.T, targets.T)
    expected = objective(lasso.coef_.reshape(5, -1), atoms, targets, l1)
    for dtype, slack in ((np.float64, 1e-7), (np.float32, 1e-4)):
        fit = ca.cone_fit(atoms.astype(dtype), targets.astype(dtype), l1=l1)
        alpha = fit.coefficients.numpy()
        assert fit.converged and alpha.min() >= 0 and alpha.dtype == dtype
        # Coordinate descent stalls above the optimum on some of these, so lower is allowed.
        assert (objective(alpha, atoms, targets, l1) <= expected + slack).all()


@pytest.mark.parametrize(("dtype", "slack"), [(np.float64, 1e-7), (np.float32, 1e-4)])
def test_many_targets_in_the_span_of_a_few_atoms(dtype, slack):
    draw = np.random.default_rng(0)
    atoms, targets = (unit(draw.normal(size=(n, 40)) * 0.9 ** np.arange(40)) for n in (9, 60))
    atoms[1], atoms[2] = atoms[0], 0  # a span with fewer dimensions than atoms
    lasso = Lasso(0.01 / 80, positive=True, fit_intercept=False, tol=1e-12, max_iter=200_000)
    expected = lasso.fit(atoms.T, targets.T).coef_ @ atoms
    fit = ca.cone_fit(atoms.astype(dtype), targets.astype(dtype))
    assert fit.converged and np.allclose(fit.coefficients.numpy() @ atoms, expected, atol=slack)
    assert np.allclose(fit.residual, np.linalg.norm(targets - expected, axis=1), atol=slack)


@pytest.mark.parametrize("seed", range(8))
def test_projection_is_scipys(seed):
    atoms, targets = random_problem(seed)
    points = targets * [[1], [1e3], [1e-3], [0], [7]]
    expected = np.stack([nnls(atoms.T, point)[0] @ atoms for point in points])
    errors = np.linalg.norm(ca.cone_project(atoms, points).numpy() - expected, axis=1)
    assert (errors <= 1e-4 * np.linalg.norm(points, axis=1)).all()


def test_equations_6_and_7_by_hand():
    # With orthonormal atoms, each coefficient is the target's coordinate less l1 / 2, or zero.
    fit = ca.cone_fit(5 * np.eye(3)[:2], np.array([[3.0, 4, 0], [0, -3, 4]]), l1=0.2)
    assert fit.coefficients.numpy() == pytest.approx(np.array([[0.5, 0.7], [0, 0]]), abs=1e-8)
    assert fit.residual.tolist() == pytest.approx([0.02**0.5, 1])
    assert fit.support.tolist() == [2, 0] and fit.coverage == pytest.approx(0.74 / 2)


def test_lengths_do_not_matter_and_zero_atoms_are_unused():
    atoms, targets = random_problem(0)
    scaled = np.vstack([atoms * np.logspace(-20, 20, len(atoms))[:, None], 0 * atoms[:1]])
    fit = ca.cone_fit(scaled, targets * 1e-9)
    assert fit.residual.tolist() == pytest.approx(ca.cone_fit(atoms, targets).residual.tolist())
    assert not fit.coefficients[:, -1].any()


def test_stopping_short_is_said():
    with pytest.warns(ca.CentroidAffinityWarning, match="did not converge"):
        assert not ca.cone_fit(*random_problem(1), max_iterations=2).converged


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (np.ones((1, 4)), {}, "width 3, but targets have width 4"),
        (np.zeros((1, 3)), {}, "Target 0 is zero"),
        (np.full((1, 3), np.nan), {}, "NaN or infinity in targets"),
        (np.ones((1, 3)), {"l1": -1}, "l1 must be"),
    ],
)
def test_bad_input(targets, options, message):
    with pytest.raises(ca.InputError, match=message):
        ca.cone_fit(np.eye(3), targets, **options)


@pytest.mark.parametrize("seed", range(4))
def test_budget_coverage_is_exact_for_one_atom_and_a_lower_bound_for_two(seed):
    draw = np.random.default_rng(seed)
    atoms, targets = unit(draw.normal(size=(12, 6))), unit(draw.normal(size=(4, 6)))
    found = ca.budget_coverage(atoms, targets, [1, 2, 50])

    def best(size):
        groups = [atoms[list(g)].T for g in itertools.combinations(range(12), size)]
        return np.array([max(1 - nnls(g, target)[1] ** 2 for g in groups) for target in targets])

    assert found[1].to_numpy() == pytest.approx(best(1))
    assert (found[1] <= found[2] + 1e-12).all() and (found[2] <= best(2) + 1e-12).all()
    assert found[50].to_numpy() == pytest.approx(best(12))


def test_containment_has_a_direction():
    wide, narrow = (
        ca.as_dictionary(atoms=atoms, encode=lambda x, atoms=atoms: (x @ atoms.T).relu())
        for atoms in (torch.eye(4), torch.eye(4)[:1])
    )
    found = ca.containment(wide, narrow, l1=0).coverage
    assert found["reference in dictionary"] == pytest.approx(1, abs=1e-4)
    assert found["dictionary in reference"] == pytest.approx(1 / 4, abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_float32_reaches_the_tolerance_on_strongly_correlated_atoms(seed):
    draw = torch.Generator().manual_seed(seed)
    spectrum = 1 / torch.arange(1.0, 129)
    atoms, targets = (torch.randn(n, 128, generator=draw) * spectrum for n in (768, 20))
    targets *= spectrum  # as a concept's pattern is
    rough = ca.cone_fit(atoms, targets, max_iterations=1000)  # so no exact finish can help
    exact = ca.cone_fit(atoms.double(), targets.double())
    assert rough.converged and torch.allclose(rough.residual.double(), exact.residual, atol=1e-4)


def test_working_sets_finish_a_sparse_problem_on_correlated_atoms():
    draw = np.random.default_rng(0)
    spectrum = np.arange(1, 257) ** -0.6
    atoms, targets = (unit(draw.normal(size=(n, 256)) * spectrum) for n in (2000, 12))
    assert (atoms @ targets.T > 0.15).sum(0).min() > 256  # too many to try at once
    lasso = Lasso(0.3 / 512, positive=True, fit_intercept=False, tol=1e-12, max_iter=100_000)
    expected = lasso.fit(atoms.T, targets.T).coef_
    d, v = (torch.from_numpy(values).float() for values in (atoms, targets))
    alpha, left = solver.in_working_sets(d, v, 0.3, 1e-5)
    assert len(left) == 0 and np.abs(alpha.numpy() - expected).max() < 2e-4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("l1", "is_sparse"), [(0.3, True), (0.22, True), (0.01, False)])
def test_working_sets_solve_sparse_problems_and_pass_dense_ones_on(dtype, l1, is_sparse):
    draw = np.random.default_rng(0)
    atoms, targets = (unit(draw.normal(size=(n, 256))) for n in (600, 12))
    lasso = Lasso(l1 / 512, positive=True, fit_intercept=False, tol=1e-12, max_iter=100_000)
    expected = lasso.fit(atoms.T, targets.T).coef_
    d, v = (torch.from_numpy(values.astype(dtype)) for values in (atoms, targets))
    assert len(solver.in_working_sets(d, v, l1, 1e-5)[1]) == (0 if is_sparse else 12)
    fit = ca.cone_fit(d, v, l1=l1)
    alpha = fit.coefficients.numpy()
    gap = objective(alpha, atoms, targets, l1) - objective(expected, atoms, targets, l1)
    assert fit.converged and np.abs(gap).max() < 1e-6
    if is_sparse:  # a dense solution lies in a flat valley, where only the objective is fixed
        assert np.abs(alpha - expected).max() < 2e-4


@pytest.mark.parametrize("step_type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("n_atoms", [40, 300])
def test_iterates_are_those_of_textbook_admm(monkeypatch, n_atoms, step_type):
    monkeypatch.setattr(admm, "step_type", lambda atoms: step_type)
    draw = np.random.default_rng(0)
    atoms, targets = (unit(draw.random((n, 64)) - 0.3) for n in (n_atoms, 6))
    rho, l1 = 0.5, 0.01
    alpha, dual = np.zeros((2, 6, n_atoms))
    for _ in range(40):
        right = targets @ atoms.T - l1 / 2 + rho * (alpha - dual)
        x = np.linalg.solve(atoms @ atoms.T + rho * np.eye(n_atoms), right.T).T
        mixed = 1.8 * x - 0.8 * alpha + dual
        alpha, dual = mixed.clip(min=0), mixed.clip(max=0)

    d, v = torch.tensor(atoms).float(), torch.tensor(targets).float()
    run = admm.Admm(d, rho, torch.zeros(6, n_atoms))
    for _ in range(4):
        run.iterate(10, admm.gradient_at(d, v, l1, run.state.relu()))
    assert abs(run.state.relu().numpy() - alpha).max() < 1e-3


def test_bfloat16_steps_take_about_as_many_iterations_on_crowded_atoms(monkeypatch):
    draw = np.random.default_rng(0)
    d, v = (torch.tensor(unit(draw.random((n, 256)))).float() for n in (2000, 20))
    counts, plain = {torch.float32: 0, torch.bfloat16: 0}, admm.Admm.iterate

    def counted(run, times, gradient):
        counts[run.dtype] += times * len(gradient)
        plain(run, times, gradient)

    monkeypatch.setattr(admm.Admm, "iterate", counted)
    for step_type in counts:
        monkeypatch.setattr(admm, "step_type", lambda atoms, chosen=step_type: chosen)
        assert not len(admm.iterate(d, v, 0.01, 1e-5, 2000)[1])
    assert counts[torch.bfloat16] < 1.15 * counts[torch.float32]


@pytest.mark.parametrize("seed", range(4))
def test_admm_alone_reaches_targets_inside_the_cone(seed):
    draw = np.random.default_rng(seed)
    spectrum = np.arange(1, 257) ** -0.5
    atoms, targets = (unit(draw.normal(size=(n, 256)) * spectrum) for n in (600, 12))
    expected = [nnls(atoms.T, target)[1] for target in targets]
    assert np.median(expected) < 1e-9  # so the multiplier vanishes
    fit = ca.cone_fit(atoms.astype("f4"), targets.astype("f4"), l1=0, max_iterations=2000)
    assert fit.converged and np.allclose(fit.residual, expected, atol=2e-3)


def test_many_wide_targets_that_are_nearly_done_are_spared_the_exact_method():
    atoms, near = torch.empty(1000, 400), torch.full((50,), 1e-4)
    assert admm.goes_on(500, near, 1e-5, atoms)
    assert not admm.goes_on(500, near, 1e-9, atoms)
    assert not admm.goes_on(500, near[:2], 1e-5, atoms)
    assert not admm.goes_on(500, near, 1e-5, atoms[:, :20])
    assert not admm.goes_on(2000, near, 1e-5, atoms)


def crowded(n_atoms, width, power=0.4):
    draw, spectrum = np.random.default_rng(0), np.arange(1.0, width + 1) ** -power
    return [unit(draw.normal(size=(n, width)) * spectrum) for n in (n_atoms, 6)]


@pytest.mark.parametrize("step_type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "repeated", "nearly flat", "tiny l1"])
def test_fifty_atoms_for_each_dimension(monkeypatch, kind, step_type):
    monkeypatch.setattr(admm, "step_type", lambda atoms: step_type)
    atoms, targets = crowded(1600, 32, power=1.5 if kind == "nearly flat" else 0.4)
    atoms = np.tile(atoms[:40], (40, 1)) if kind == "repeated" else atoms
    l1 = 1e-3 if kind == "tiny l1" else 0.01
    fit = ca.cone_fit(atoms.astype("f4"), targets.astype("f4"), l1=l1)
    alpha = fit.coefficients.double().numpy()
    gradient = 2 * (alpha @ atoms - targets) @ atoms.T + l1
    assert fit.converged and alpha.min() >= 0 and abs(np.minimum(alpha, gradient)).max() < 1.1e-5


def test_atoms_that_are_all_zero_cover_nothing():
    fit = ca.cone_fit(torch.zeros(40, 3), torch.eye(3))
    assert fit.converged and fit.coverage == 0 and not fit.coefficients.any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_penalty_that_no_atom_is_worth_gives_zeros(dtype):
    fit = ca.cone_fit(*(part.astype(dtype) for part in crowded(40, 3)), l1=3)
    assert fit.converged and not fit.coefficients.any()

"""What must hold for any input, on seeded random ones: of the metrics, saving and shuffling."""

import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.core.rows import shuffled
from centroid_affinity.dictionaries.classical import LEARNERS
from centroid_affinity.dictionaries.families import FAMILIES

seeds = pytest.mark.parametrize("seed", range(5))


def random_case(seed):
    """Rows, atoms and concepts, of random sizes."""
    draw = torch.Generator().manual_seed(seed)
    width, n_atoms, n_concepts = torch.randint(3, 20, (3,), generator=draw).tolist()
    return [torch.randn(n, width, generator=draw) for n in (300, n_atoms, n_concepts)]


def linear(atoms):
    return ca.as_dictionary(atoms=atoms, encode=lambda x: (x @ atoms.T - 1).relu())


@seeds
def test_metrics_ignore_a_rotation_and_the_order_of_atoms_and_concepts(seed):
    x, atoms, concepts = random_case(seed)
    turn = torch.linalg.qr(x[: x.shape[1]]).Q
    before = ca.align(linear(atoms), linear(concepts), x).to_dict()
    after = ca.align(linear(atoms.flip(0) @ turn), linear(concepts.roll(1, 0) @ turn), x @ turn)
    del before["support"]  # a count, which rounding can move by one
    del before["rho_geom"]  # Eq. 8 correlates coordinates, so it depends on the axes
    assert {name: getattr(after, name) for name in before} == pytest.approx(before, abs=3e-3)


@seeds
def test_a_dictionary_holds_its_own_atoms(seed):
    x, atoms, concepts = random_case(seed)
    found = ca.align(linear(torch.cat([atoms, concepts])), linear(concepts), x, l1=0)
    assert min(found.coverage, found.r2, found.r2_held_out) > 0.995 and found.residual < 0.01


@seeds
def test_more_atoms_never_fit_worse_and_shares_stay_in_range(seed):
    x, atoms, concepts = random_case(seed)
    few, more = (ca.align(linear(a), linear(concepts), x, l1=0) for a in (atoms[:2], atoms))
    assert more.r2 >= few.r2 - 1e-6 and (more.cone.residual <= few.cone.residual + 1e-3).all()
    shares = {k: v for k, v in more.to_dict().items() if k not in ("support", "r2_held_out")}
    del shares["match_entropy_bits"]
    assert all(0 <= value <= 1 + 1e-5 for value in shares.values()), shares


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", [*FAMILIES, *LEARNERS])
def test_a_saved_dictionary_gives_the_same_bits(kind, seed, tmp_path):
    x = random_case(seed)[0].abs() * 100.0 ** (2 * seed - 1)
    if kind in FAMILIES:
        fitted = ca.fit_sae(x, kind, k=2, steps=10, seed=seed)
    else:
        fitted = ca.fit_dictionary(x, kind, n_atoms=2, seed=seed)
    loaded = ca.load(fitted.save(tmp_path / "données sauvées"))
    assert type(loaded) is type(fitted) and loaded.atoms.equal(fitted.atoms)
    assert loaded.encode(x).equal(fitted.encode(x)) and loaded(x).equal(fitted(x))


@seeds
def test_a_store_gives_back_its_rows_whatever_the_batches(seed, tmp_path):
    x = random_case(seed)[0]
    tokens = x.view(-1, seed + 1, x.shape[1])
    options = {"spaces": "inputs", "tokens": "all", "batch_size": 7 * seed + 3, "out": tmp_path}
    ca.extract(torch.nn.Identity(), tokens, **options)
    rows = ca.load(tmp_path)["inputs"]
    assert rows.tensor().equal(x) and rows.sample.equal(torch.arange(300) // (seed + 1))


@seeds
def test_every_batch_of_a_long_sorted_table_meets_every_tenth(seed):
    n, batches = 1_000_003, shuffled(1_000_003, 4096, seed, start=50 * seed)
    for _ in range(20):
        shares = (10 * next(batches) // n).bincount(minlength=10) / 4096
        assert (shares - 0.1).abs().max() < 0.04

"""What every kind of sparse autoencoder promises, and its gradient against dense autograd."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from sklearn.decomposition import PCA

import centroid_affinity as ca
from centroid_affinity.core import kernels
from centroid_affinity.core.devices import generator, seeded
from centroid_affinity.core.kernels import affine
from centroid_affinity.data.digits import digits
from centroid_affinity.dictionaries.autoencoder import Batch
from centroid_affinity.dictionaries.families import FAMILIES
from centroid_affinity.dictionaries.matching_pursuit import _pursue_plainly, pursue
from centroid_affinity.dictionaries.sparse_step import top_scores
from centroid_affinity.dictionaries.thresholds import _top_places

TRAIN, TEST = (part.tensors[0].flatten(1) for part in digits().values())
every_kind = pytest.mark.parametrize("kind", FAMILIES)


@functools.cache
def on_digits(kind):
    return ca.fit_sae(TRAIN, kind, expansion=4, k=8, steps=200)


@functools.cache
def planted():
    draw = generator(123)
    atoms = F.normalize(torch.randn(128, 64, generator=draw), dim=1)
    chosen = torch.rand(20_000, 128, generator=draw).topk(3).indices
    x = ((0.5 + torch.rand(20_000, 3, 1, generator=draw)) * atoms[chosen]).sum(1)
    return atoms, x + 0.01 * torch.randn(x.shape, generator=draw)


@pytest.mark.parametrize("kind", ["topk", "batchtopk", "jumprelu", "mp"])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (100, 1), (0, 1000)])
def test_planted_atoms_are_recovered(kind, shift, scale):
    atoms, x = planted()
    # The default run is four times as long, and is only needed once per kind.
    steps = None if (shift, scale) == (0, 1) else 500
    cosines = atoms @ ca.fit_sae(x * scale + shift, kind, k=3, expansion=4, steps=steps).atoms.T
    assert cosines[linear_sum_assignment(cosines.numpy(), maximize=True)].mean() >= 0.9


@every_kind
def test_lands_on_k_with_live_unit_atoms(kind):
    sae = on_digits(kind)
    held_out = ca.evaluate(sae, TEST)
    assert abs(held_out.active_atoms / 8 - 1) < 0.15
    assert held_out.explained_variance > (0.55 if kind == "vanilla" else 0.8)
    assert ca.evaluate(sae, TRAIN).dead_share < 0.05
    assert torch.allclose(sae.atoms.norm(dim=1), torch.ones(256))


@every_kind
def test_a_code_is_non_negative_and_ignores_its_batch(kind):
    sae, outlier = on_digits(kind), 1e4 * TEST[-1:]
    codes = sae.encode(TEST)
    assert codes.min() == 0 and sae.encode(-outlier).min() == 0
    for row in range(8):
        alone = sae.encode(TEST[row : row + 1])[0]
        beside = sae.encode(torch.cat([TEST[row : row + 1], outlier]))[0]
        assert torch.allclose(alone, codes[row], atol=1e-4)
        assert torch.allclose(beside, codes[row], atol=1e-4)


def test_codes_survive_reloading_in_a_new_process(tmp_path):
    np.save(tmp_path / "x.npy", TEST.numpy())
    for kind in FAMILIES:
        on_digits(kind).save(tmp_path / kind)
    script = (
        "import sys, numpy as np, centroid_affinity as ca\n"
        "folder, *kinds = sys.argv[1:]\n"
        "for kind in kinds:\n"
        "    sae, x = ca.load(f'{folder}/{kind}'), np.load(f'{folder}/x.npy')\n"
        "    np.savez(f'{folder}/{kind}.npz', codes=sae.encode(x), rebuilt=sae(x))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path, *FAMILIES], check=True)
    for kind in FAMILIES:
        found = np.load(tmp_path / f"{kind}.npz")
        assert np.allclose(found["codes"], on_digits(kind).encode(TEST), atol=1e-5), kind
        assert np.allclose(found["rebuilt"], on_digits(kind)(TEST), atol=1e-5), kind


@every_kind
def test_the_seed_decides_the_atoms_and_global_state_is_left_alone(kind):
    before = torch.get_rng_state()
    first, other = (ca.fit_sae(TRAIN, kind, steps=30, seed=seed).atoms for seed in (1, 2))
    with torch.inference_mode(), torch.autocast("cpu"):
        again = ca.fit_sae(TRAIN, kind, steps=30, seed=1).atoms
    assert torch.equal(first, again) and not torch.allclose(first, other)
    assert torch.equal(torch.get_rng_state(), before)


@every_kind
def test_untrained_atoms_owe_nothing_to_the_data(kind):
    one, other = (ca.fit_sae(x, kind, k=8, steps=0) for x in (TRAIN, TEST))
    assert torch.equal(one.atoms, other.atoms)
    assert abs(ca.evaluate(one, TEST).active_atoms / 8 - 1) < 0.15


@every_kind
@pytest.mark.parametrize(
    ("n", "width", "n_atoms", "k"), [(3, 1, 1, 1), (5, 3, 7, 7), (40, 2, 97, 1)]
)
def test_tiny_and_odd_sizes(kind, n, width, n_atoms, k):
    x = torch.randn(n, width, generator=generator(0), dtype=torch.float64).numpy()
    sae = ca.fit_sae(x, kind, n_atoms=n_atoms, k=k, steps=25)
    assert sae(x).isfinite().all() and sae.encode(x[:0]).shape == (0, n_atoms)


@every_kind
def test_heavy_tails_and_repeated_rows(kind):
    x = TRAIN.clone()
    x[::2], x[1::97] = x[0], 30 * x[1::97]
    sae = ca.fit_sae(x, kind, k=6, steps=200)
    assert ca.evaluate(sae, x).explained_variance > 0.5


def dense_loss(sae, z):
    """Each family's loss from its definition, with every product dense."""
    atoms, penalty = sae.decoder, 0
    if sae.kind == "mp":
        r = z - sae.offset
        for _ in range(sae.k):
            amount, atom = (r @ atoms.T).max(1, keepdim=True)
            r = r - amount.relu() * atoms[atom[:, 0]]
        return r.square().sum()
    p = z @ sae.encoder.T + sae.bias
    if sae.kind == "archetypal":
        atoms = F.normalize(sae.logits.softmax(1) @ sae.points + sae.slack, dim=1)
    if sae.kind in ("topk", "archetypal"):
        codes = p.relu() * (p >= p.topk(sae.k).values[:, -1:])
    elif sae.kind in ("batchtopk", "matryoshka"):
        codes = p.relu() * (p >= p.flatten().topk(sae.k * len(z)).values[-1])
    elif sae.kind == "vanilla":
        codes = p.relu()
        penalty = sae.penalty_weight() * codes.sum()
    else:
        theta, width = sae.threshold, sae.bandwidth()
        kernel, change = ((p - theta).abs() < width / 2) / width, theta - theta.detach()
        codes = p * (p > theta) - (theta * kernel).detach() * change
        penalty = sae.penalty_weight() * ((p > theta).double() - kernel.detach() * change).sum()
    sizes = (8, 32, 128) if sae.kind == "matryoshka" else (128,)
    errors = [(codes[:, :n] @ atoms[:n] + sae.offset - z).square().sum() for n in sizes]
    return sum(errors) / len(sizes) + penalty


@every_kind
def test_sparse_gradients_equal_dense_autograd(kind):
    sae = ca.fit_sae(TRAIN, kind, k=8, steps=100).double().requires_grad_()
    learned = [p for name, p in sae.named_parameters() if (kind, name) != ("archetypal", "decoder")]
    sae.decoder.requires_grad_(kind != "archetypal")
    z = sae.standardise(TRAIN[:64].double())
    active = (sae.codes(z) > 0).sum(0)
    expected = dense_loss(sae, z)
    dense = torch.autograd.grad(expected, learned)
    loss, usage = sae.loss(Batch(z, z, len(z), z.dtype))
    assert torch.isclose(loss, expected, rtol=1e-10)
    by_batch = kind in ("batchtopk", "matryoshka")
    assert usage.sum() == 8 * 64 if by_batch else torch.equal(usage.long(), active)
    for ours, theirs in zip(torch.autograd.grad(loss, learned), dense, strict=True):
        assert theirs.any() and torch.allclose(ours, theirs, rtol=1e-8, atol=1e-10)


def test_a_matryoshka_of_one_prefix_is_batchtopk():
    options = {"k": 8, "steps": 20, "precision": "float32"}
    nested = ca.fit_sae(TRAIN, "matryoshka", prefixes=[], **options)
    assert torch.allclose(nested.atoms, ca.fit_sae(TRAIN, "batchtopk", **options).atoms, atol=1e-4)


def test_a_matryoshkas_first_atoms_rebuild_rows_on_their_own():
    def error(sae):
        return (sae.decode(sae.encode(TEST) * (torch.arange(256) < 16)) - TEST).square().sum()

    assert error(on_digits("matryoshka")) < 0.5 * error(on_digits("batchtopk"))


def test_revivals_do_not_wreck_a_dictionary_with_more_atoms_than_rows():
    rows = TRAIN[:300]
    sae = ca.fit_sae(rows, k=16, n_atoms=1024, steps=150)
    pca = PCA(8).fit(rows.numpy())
    error = (pca.inverse_transform(pca.transform(TEST.numpy())) - TEST.numpy()) ** 2
    assert (sae(TEST) - TEST).square().sum() < error.sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("n", [9, 2100])  # one block, and several with a short last one
@pytest.mark.parametrize("shift", [0, -34])  # with the second, few scores are positive
def test_top_scores_are_the_largest_positive_ones(dtype, n, shift):
    draw = generator(0)
    x, weight = (torch.randint(-3, 4, (m, 8), generator=draw).float() for m in (n, 7680))
    scores = x @ weight.T + shift  # small whole numbers, so exact in both types
    values, atoms = top_scores(x, weight, torch.full((7680,), shift), 32, dtype)
    assert torch.equal(scores.gather(1, atoms), values)
    assert torch.equal(values.sort(descending=True).values.relu(), scores.topk(32).values.relu())


@pytest.mark.parametrize(("n", "count"), [(50_021, 900), (97, 1), (64, 64), (1, 1)])
@pytest.mark.parametrize("ties", [False, True])
def test_a_batchs_top_places_are_topk(n, count, ties):
    flat = torch.randn(n, generator=generator(0))
    flat = flat.round() if ties else flat
    places = _top_places(flat, count)
    assert (places.diff() > 0).all()
    assert torch.equal(flat[places].sort(descending=True).values, flat.topk(count).values)


@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
def test_the_fast_product_takes_any_layout(onednn, monkeypatch):
    monkeypatch.setattr(kernels, "onednn_takes", lambda dtype: onednn)
    with seeded(0):
        x, weight, bias = torch.randn(30, 14).T[::2], torch.randn(30, 11).T, torch.randn(22)[::2]
    assert torch.allclose(affine(x, weight, bias), F.linear(x, weight, bias), atol=1e-5)


def test_pursuit_with_the_gram_matrix_makes_the_plain_choices():
    with seeded(0):
        r, atoms = torch.randn(200, 12).double(), F.normalize(torch.randn(48, 12).double(), dim=1)
    assert torch.equal(pursue(r, atoms, 6, r.dtype), _pursue_plainly(r, atoms, 6))


@pytest.mark.parametrize("kind", ["topk", "batchtopk", "jumprelu"])
def test_targets_may_have_their_own_width_and_units(kind):
    with seeded(0):
        mix = torch.randn(64, 10)
    y, new_y = (500 + 40 * (x @ mix).relu() for x in (TRAIN, TEST))
    sae = ca.fit_transcoder(TRAIN, y, kind, k=8, steps=300)
    assert (sae(TEST) - new_y).square().sum() < 0.2 * (new_y - new_y.mean(0)).square().sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "jump_relu"}, "Did you mean 'jumprelu'"),
        ({"k": 500}, "only 128 atoms"),
        ({"k": 0}, "k must be"),
        ({"steps": -1}, "steps must be"),
        ({"delta": 0.1}, "kind='archetypal'"),
        ({"kind": "archetypal", "delta": -1}, "delta must be"),
        ({"prefixes": [8]}, "kind='matryoshka'"),
        ({"kind": "matryoshka", "prefixes": [8, 129]}, "only 128 atoms"),
        ({"kind": "matryoshka", "prefixes": [0.25]}, "each of prefixes must be"),
        ({"kind": "matryoshka", "prefixes": 8}, "must be a list"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"n_atoms": 10**10, "k": 4}, r"needs about [\d,.]+ GB.*Lower n_atoms"),
        ({"x": torch.ones(9, 3)}, "All rows of x are the same"),
        ({"x": TRAIN[:1]}, "at least 2"),
        ({"learning_rate": 1e30, "steps": 60}, "diverged"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ca.InputError, match=message):
        ca.fit_sae(**{"x": TRAIN, **options})

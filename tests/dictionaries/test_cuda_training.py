"""Sparse autoencoders on a GPU, against the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F

import centroid_affinity as ca
from centroid_affinity.core.devices import generator
from centroid_affinity.dictionaries.families import FAMILIES
from centroid_affinity.dictionaries.training import Plan, Trainer

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.parametrize("kind", FAMILIES),
]


@pytest.fixture(scope="module")
def x():
    draw = generator(123)
    atoms = F.normalize(torch.randn(128, 64, generator=draw), dim=1)
    chosen = torch.rand(20_000, 128, generator=draw).topk(3).indices
    rows = ((0.5 + torch.rand(20_000, 3, 1, generator=draw)) * atoms[chosen]).sum(1)
    return rows + 0.01 * torch.randn(rows.shape, generator=draw)


def trainer_on(device, sae, precision="float32"):
    sae = copy.deepcopy(sae).to(device).requires_grad_()
    sae.decoder.requires_grad_(sae.kind != "archetypal")
    return Trainer(sae, Plan(100, 4096, 1e-3, 10, precision))


def test_gradients_and_codes_match_the_cpu(kind, x):
    sae = ca.fit_sae(x, kind, k=3, expansion=4, steps=50, device="cpu")
    codes = copy.deepcopy(sae).cuda().encode(x[:512].cuda())
    assert codes.is_cuda
    assert torch.isclose(codes.cpu(), sae.encode(x[:512]), atol=1e-4).all(1).float().mean() > 0.99
    cpu, gpu = trainer_on("cpu", sae), trainer_on("cuda", sae)
    assert torch.isclose(cpu.step(x[:512]), gpu.step(x[:512].cuda()).cpu(), rtol=1e-3)
    for name, parameter in cpu.learned.items():
        difference = gpu.learned[name].grad.cpu() - parameter.grad
        assert difference.norm() < 1e-2 * parameter.grad.norm(), name


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_step_never_waits_for_the_device(kind, precision, x):
    trainer = trainer_on("cuda", ca.fit_sae(x, kind, k=3, steps=5), precision)
    batch = x[:4096].cuda()
    before = trainer.step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        after = trainer.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert after.isfinite() and after != before


def test_training_repeats_exactly_and_is_as_good_as_on_the_cpu(kind, x, tmp_path):
    options = {"k": 3, "expansion": 4, "steps": 400}
    prefetched = ca.fit_sae(x, kind, device="cuda", out=tmp_path, **options)
    resumed = ca.fit_sae(x, kind, device="cuda", out=tmp_path, **options)
    again = ca.fit_sae(x, kind, device="cuda", **options)
    assert torch.equal(prefetched.atoms, again.atoms) and torch.equal(resumed.atoms, again.atoms)
    resident = ca.fit_sae(x.cuda(), kind, **options)
    assert resident.atoms.is_cuda and prefetched.atoms.is_cpu
    expected = ca.evaluate(ca.fit_sae(x, kind, device="cpu", **options), x).explained_variance
    for sae in (prefetched, resident):
        assert abs(ca.evaluate(sae, x).explained_variance - expected) < 0.03


def test_the_plain_recipe_matches_the_cpu(kind, x):
    options = {"k": 3, "steps": 10, "recipe": "plain", "precision": "float32"}
    cpu, gpu = (ca.fit_sae(x, kind, device=device, **options) for device in ("cpu", "cuda"))
    assert (cpu.atoms - gpu.atoms).norm() < 1e-2 * cpu.atoms.norm()

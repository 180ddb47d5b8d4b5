"""Partitions, transcoders and the two small experiments, with the model on a GPU."""

import pytest
import torch
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import generator, seeded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_model_on_the_gpu_has_the_same_partition(dtype):
    with seeded(0):
        layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(12, 6), nn.BatchNorm1d(6), nn.PReLU()).to(dtype)
        images = torch.randn(3, 1, 6, 6)
    found = ca.partition(model.cuda(), through=images.cuda())
    assert next(model.parameters()).is_cuda
    expected = ca.partition(model.cpu().double(), through=images)
    torch.testing.assert_close(found.areas, expected.areas)
    torch.testing.assert_close(found.slopes, expected.slopes)


@pytest.mark.parametrize("kind", ["topk", "jumprelu"])
def test_a_transcoder_on_the_gpu(kind):
    x = (4 * torch.rand(3000, 2, generator=generator(0)) - 2).cuda()
    fitted = ca.fit_transcoder(x, x.abs(), kind, n_atoms=16, k=4, steps=400, device="cuda")
    assert fitted.atoms.is_cuda and fitted.explained_variance(x, x.abs()) > 0.8
    expected = fitted.as_network().double()(x.double()).cpu()
    torch.testing.assert_close(ca.partition(fitted)(x), expected)


def test_the_experiments_agree_with_the_cpu():
    sizes = {"width": 8, "steps": 100, "resolution": 8, "n": 8, "dictionary_steps": 10}
    cpu, cuda = (
        ca.experiments.polygons("star", "relu", seeds=1, device=device, **sizes).to_frame().iloc[0]
        for device in ("cpu", "cuda")
    )
    assert cuda.regions == cpu.regions
    assert cuda.focus_last == pytest.approx(cpu.focus_last, abs=0.01)

    sizes = {"pairs": 2, "seeds": 1, "stops": 3, "n": 8, "steps": 30}
    cpu, cuda = (
        ca.experiments.mnist(ca.digits(), device=device, **sizes).paths.dimension.to_numpy()
        for device in ("cpu", "cuda")
    )
    assert cuda == pytest.approx(cpu, rel=0.05)

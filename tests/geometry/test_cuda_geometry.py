"""Centroids, attribution and extraction on a GPU give the CPU's results."""

import copy

import PIL.Image
import pytest
import torch
from torch import nn

import centroid_affinity as ca

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def assert_near(found, expected, tolerance):
    assert (found.cpu() - expected).norm() <= tolerance * expected.norm()


CALLS = {
    "closed form": lambda net, x: ca.centroids(net, x, "0", direction=torch.arange(4)),
    "span": lambda net, x: ca.centroids(net, x, "0.1:2"),
    "softened": lambda net, x: ca.centroids(ca.soften(net, "0.1:2", sharpness=2), x),
    "attribution": lambda net, x: ca.neuron_attribution(net, x, "0"),
    "pruning": lambda net, x: ca.neuron_attribution(net, x, layer="0.1", per_point=True),
    "affinity": lambda net, x: ca.affinity(net, x, n=16).dimension,
    "path": lambda net, x: ca.affinity_path(net, x[0], x[1], n=16).dimension,
    "local": lambda net, x: ca.local_centroids(net, x, radius=0.5),
    "radii": lambda net, x: ca.radii(net, x),
}


@pytest.mark.parametrize("call", CALLS)
def test_geometry(call):
    block = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 4))
    net = nn.Sequential(block, nn.LeakyReLU(), nn.Linear(4, 3)).double()
    x, moved = torch.randn(8, 4).double(), copy.deepcopy(net).cuda()
    for given in (x, x.cuda()):
        found = CALLS[call](moved, given)
        assert found.device == given.device
        assert_near(found, CALLS[call](net, x), 1e-6)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-3), ("bfloat16", 0.08)])
@pytest.mark.parametrize(
    ("name", "settings"), [("test_vit", {}), ("test_resnet", {"zero_init_last": False})]
)
def test_extraction_from_a_folder(name, settings, precision, tolerance, tmp_path):
    model = pytest.importorskip("timm").create_model(name, **settings)
    for n in range(20):
        PIL.Image.effect_noise((64, 64), 10 * n).save(tmp_path / f"{n}.png")
    options = {"spaces": ["activations", "centroids", "embedding"], "batch_size": 8}
    on_cpu = ca.extract(model, tmp_path, **options, device="cpu")
    on_gpu = ca.extract(model, tmp_path, **options, device="cuda", precision=precision)
    assert not next(model.parameters()).is_cuda
    for space in on_cpu.spaces:
        assert_near(on_gpu[space].tensor(), on_cpu[space].tensor(), tolerance)


def test_texts_and_prompts():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 128, "initializer_range": 0.3}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, texts = transformers.GPT2LMHeadModel(config), ["a cone", "of", "many atoms"]

    def results(device):
        def as_bytes(text):
            return list(text.encode())

        rows = ca.extract(model, texts, tokens="all", transform=as_bytes, device=device)
        options = {"confirm": 128, "tokenizer": as_bytes, "device": device}
        table = ca.prompt_attribution(model, "a b", "x", "y", **options)
        table = table.sort_values(["layer", "neuron"])[["attribution", "logit_change"]]
        return rows["centroids"].tensor(), torch.tensor(table.to_numpy())

    for found, expected in zip(results("cuda"), results("cpu"), strict=True):
        assert_near(found, expected, 1e-3)

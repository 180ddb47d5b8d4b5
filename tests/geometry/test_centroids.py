"""`capture` and `centroids` against explicit Jacobians, on awkward models and awkward callers."""

import contextlib
import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import jacobian

import centroid_affinity as ca
from centroid_affinity.geometry.component import find_site
from centroid_affinity.geometry.mlp import find_mlp

pytestmark = pytest.mark.filterwarnings("error::centroid_affinity.CentroidAffinityWarning")


@pytest.fixture(autouse=True)
def _seed():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def noise(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def explicit(function, z, direction=1.0):
    """Jᵀv from the whole Jacobian."""
    y = function(z.clone())
    full = jacobian(lambda z: function(z.clone()), z).reshape(y.numel(), -1)
    return ((direction * torch.ones_like(y)).flatten() @ full).view_as(z)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)


class Calling(nn.Module):
    """A module whose forward is `function(self, ...)`, over the given parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)
        self.double()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def linears(*names):
    return {name: nn.Linear(4, 4) for name in names}


def convnet():
    layers = [nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)]
    layers += [nn.MaxPool2d(2), nn.Dropout(0.5), nn.Flatten(), nn.Linear(12, 4), nn.Tanh()]
    net = nn.Sequential(*layers).double()
    net(noise(8, 2, 4, 4))  # moves the running statistics
    return net.eval()


@pytest.mark.parametrize(
    ("component", "start", "stop"),
    [(None, 0, 8), ("0", 0, 1), ("2", 2, 3), ("1:3", 1, 4), ("2:7", 2, 8), ("6:6", 6, 7)],
)
def test_modules_and_spans(component, start, stop):
    net, x = convnet(), noise(3, 2, 4, 4)
    z = net[:start](x).detach()
    seen = ca.capture(net, x, component)
    assert_same(seen.inputs, z)
    assert_same(seen.outputs, net[start:stop](z.clone()))
    assert_same(ca.centroids(net, x, component), explicit(net[start:stop], z))


def test_nested_and_overlapping_sites_in_one_pass():
    net, x, sites = convnet(), noise(3, 2, 4, 4), ["0:3", "2", "2:7", None, "1:2"]
    passes = []
    net[0].register_forward_hook(lambda *_: passes.append(1))
    together = ca.centroids(net, x, sites)
    assert len(passes) == 1
    for site in sites:
        assert_same(together[site], ca.centroids(net, x, site))


def test_a_span_includes_the_skip_connection_that_crosses_it():
    net = Calling(lambda m, z: m.c(z + m.b(m.a(z).tanh())), **linears("a", "b", "c"))
    x = noise(3, 4)
    assert_same(ca.centroids(net, x, "a:c"), explicit(net, x))
    assert_same(ca.centroids(net, x, "a:b"), explicit(lambda z: net.b(net.a(z).tanh()), x))


def test_a_caller_that_relies_on_an_in_place_write():
    def forward(m, z):
        h = m.a(z)
        m.relu(h)
        return m.b(h)

    net, x = Calling(forward, relu=nn.ReLU(inplace=True), **linears("a", "b")), noise(5, 4)
    found = ca.centroids(net, x, ["relu", None])
    assert_same(found["relu"], (net.a(x) > 0).double())
    assert_same(found[None], explicit(net, x))


def test_an_output_that_is_overwritten_later_is_captured_as_it_was():
    net = Calling(lambda m, z: m.a(z).mul_(0), **linears("a"))
    x = noise(2, 4)
    assert_same(ca.capture(net, x, "a").outputs, net.a(x))


@pytest.mark.parametrize("pack", [lambda y: (y, None), lambda y: [None, y], lambda y: {"y": y}])
def test_packed_outputs_and_keyword_inputs(pack):
    inner = Calling(lambda m, mask, h: pack(m.a(h).tanh() * mask), **linears("a"))
    net = Calling(lambda m, z: m.inner(mask=z.new_full((1,), 2), h=z), inner=inner)
    x = noise(2, 4)
    assert_same(ca.centroids(net, {"z": x}, "inner"), explicit(lambda z: 2 * inner.a(z).tanh(), x))


def test_each_call_of_a_shared_module():
    net, x = Calling(lambda m, z: m.act(m.a(m.act(z))), act=nn.Tanh(), **linears("a")), noise(2, 4)
    assert_same(ca.centroids(net, x, "act@1"), explicit(torch.tanh, net.a(x.tanh()).detach()))
    assert_same(ca.centroids(net, x, "act@0:act@1"), explicit(net, x))
    with pytest.raises(ca.InputError, match="more than once"):
        ca.centroids(net, x, "act")
    with pytest.raises(ca.InputError, match="did not run"):
        ca.centroids(net, x, "act@2")


@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (3, 4)])
@pytest.mark.parametrize("closed_form", [True, False])
def test_direction_broadcasts(shape, closed_form):
    layers = [nn.Linear(5, 7), nn.GELU(), nn.Linear(7, 4), nn.Tanh()]
    net, x, v = nn.Sequential(*layers[: 4 - closed_form]).double(), noise(3, 5), noise(shape)
    assert_same(ca.centroids(net, x, direction=v), explicit(net, x, v))
    assert_same(
        ca.centroids(net, x.numpy(), direction=v.tolist()).float(), explicit(net, x, v).float()
    )


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).double().eval()


def library_block(name):
    import timm.layers
    import torchvision
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaMLP

    llama = LlamaConfig(hidden_size=8, intermediate_size=12, num_attention_heads=2)
    return {
        "gpt2": lambda: gpt2().transformer.h[0].mlp,
        "llama": lambda: LlamaMLP(llama),
        "timm": lambda: timm.layers.Mlp(8, 12, drop=0.5),
        "timm swiglu": lambda: timm.layers.SwiGLU(8, 12),
        "torchvision": lambda: torchvision.ops.MLP(8, [12, 8], inplace=True),
    }[name]()


@pytest.mark.parametrize("name", ["gpt2", "llama", "timm", "timm swiglu", "torchvision"])
def test_closed_form_is_taken_and_is_right(name):
    block, z, v = library_block(name).double().eval(), noise(2, 3, 8), noise(8)
    for weight in block.parameters():
        nn.init.normal_(weight, std=0.5)
    assert find_mlp(find_site(block, None))
    assert_same(ca.centroids(block, z), explicit(block, z))
    assert_same(ca.centroids(block, z, direction=v), explicit(block, z, v))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, z: 2 * m.b(F.gelu(m.a(z))),
        lambda m, z: z + m.b(F.gelu(m.a(z))),
        lambda m, z: m.b(F.softmax(m.a(z), -1)),
        lambda m, z: m.a(F.gelu(m.b(z))),
        lambda m, z: m.a(F.gelu(m.a(z))),
        lambda m, z: m.b(F.gelu(m.a(z)) * m.a(z)),
        lambda m, z: m.b(F.gelu(m.a(z), approximate="tanh")),
        lambda m, z: m.b(F.leaky_relu(m.a(z), 0.3, True)),
        lambda m, z: m.b(F.gelu(m.a(z))) if z.sum() > 1e9 else m.a(z),
    ],
)
def test_look_alikes_of_an_mlp(forward):
    block, z = Calling(forward, **linears("a", "b")), noise(3, 4)
    assert_same(ca.centroids(block, z), explicit(block, z))


def test_a_users_hook_is_part_of_the_function():
    block, z = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4)).double(), noise(3, 4)
    block[1].register_forward_hook(lambda module, args, output: output.flip(-1))
    assert_same(ca.centroids(block, z), explicit(block, z))


def test_hugging_face_blocks_and_outputs():
    model, ids = gpt2(), torch.randint(20, (2, 4))
    embedded = model.transformer.wte(ids).detach()
    assert_same(ca.capture(model, {"input_ids": ids, "labels": ids}).outputs, model(ids).logits)
    whole = explicit(lambda z: model(inputs_embeds=z).logits, embedded)
    assert_same(ca.centroids(model, {"inputs_embeds": embedded}), whole)
    assert_same(ca.centroids(model, ids, "transformer.h.0:lm_head"), whole)
    with pytest.raises(ca.InputError, match="after the embedding"):
        ca.centroids(model, ids)


@pytest.mark.parametrize("component", ["transformer.h.1", "transformer.h.1.mlp"])
def test_padding_does_not_count(component):
    model, ids = gpt2(), torch.randint(20, (1, 6))
    padded = {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0]])}
    mu = ca.centroids(model, padded, component)
    assert_same(mu[:, :4], ca.centroids(model, ids[:, :4], component))
    assert not mu[:, 4:].any()


@pytest.mark.parametrize("component", [None, "0", "0.1:1"])
@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)],
    ids=["no_grad", "inference_mode", "autocast"],
)
def test_the_callers_mode_changes_nothing(mode, component):
    net = nn.Sequential(nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4)), nn.Tanh())
    x, v = torch.randn(3, 4), torch.randn(4)
    expected = ca.centroids(net, x, component, direction=v)
    with mode():
        before = torch.is_grad_enabled()
        for model in (net, copy.deepcopy(net)):  # the copy's weights are made under the mode
            found = ca.centroids(model, x.clone(), component, direction=v.clone())
            torch.testing.assert_close(found, expected)
        assert torch.is_grad_enabled() == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("ending", ["softmax", "layer norm", "centred weights"])
def test_a_vanishing_centroid_is_announced(ending, dtype):
    net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 16)).to(dtype)
    if ending == "centred weights":
        net[2].weight.data -= net[2].weight.data.mean(0)
    else:
        net.append(nn.Softmax(-1) if ending == "softmax" else nn.LayerNorm(16, dtype=dtype))
    x = torch.randn(5, 8, dtype=dtype)
    with pytest.warns(ca.CentroidAffinityWarning, match="vanishes.*direction"):
        ca.centroids(net, x)
    ca.centroids(net, x, direction=torch.arange(16))


def test_a_small_jacobian_is_not_a_vanishing_centroid():
    net = nn.Linear(4, 4)
    net.weight.data *= 1e-12
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(ca.centroids(net, torch.ones(1, 4))[0], net.weight.sum(0))


def snapshot(model):
    modules = [
        (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)))
        for m in model.modules()
    ]
    weights = [
        (w.tolist(), w.requires_grad, w.grad is None or w.grad.tolist())
        for w in [*model.parameters(), *model.buffers()]
    ]
    return modules, weights, torch.get_rng_state().tolist(), torch.is_grad_enabled()


CALLS = {
    "capture": lambda net, x: ca.capture(net, x, "1:6"),
    "centroids": lambda net, x: ca.centroids(net, x, ["1:6", "2", None]),
    "attribution": lambda net, x: ca.neuron_attribution(net, x, "0:6"),
    "affinity": lambda net, x: ca.affinity(net, x, "0:6", n=4),
    "local_centroids": lambda net, x: ca.local_centroids(net, x, radius=1, n=2),
    "radii": lambda net, x: ca.radii(net, x),
    "drift": lambda net, x: ca.drift(net, ca.harden(ca.soften(net, "1:6")), x),
    "extract": lambda net, x: ca.extract(net, x, "0:6"),
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_the_model_comes_back_as_it_was(call, fails):
    def trip(module, args):
        if fails:
            raise KeyboardInterrupt

    net, x = convnet().train(), noise(4, 2, 4, 4).requires_grad_()
    net(x.detach()).sum().backward()
    net[4].eval()
    net[0].bias.requires_grad_(False)
    net[5].register_forward_pre_hook(trip)
    before, given = snapshot(net), x.detach().clone()
    with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext():
        CALLS[call](net, x)
    assert snapshot(net) == before
    assert torch.equal(x, given) and x.grad is None


def test_results_are_float32_without_a_graph():
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4, requires_grad=True)
    for model in (net, copy.deepcopy(net).bfloat16()):
        for result in (ca.centroids(model, x), ca.capture(model, x).outputs):
            assert result.dtype == torch.float32 and not result.requires_grad


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"component": "frist"}, "Did you mean 'first'"),
        ({"component": "last:first"}, "ends before it starts"),
        ({"component": "unused"}, "did not run"),
        ({"component": "first@x"}, "call's index"),
        ({"component": 3}, "module's name"),
        ({"component": []}, "empty"),
        ({"model": "resnet50"}, "torch.nn.Module"),
        ({"x": np.ones((2, 5))}, r"shape \[2, 5\]"),
        ({"x": np.ones((0, 4))}, "empty"),
        ({"x": np.full((2, 4), np.nan)}, "NaN"),
        ({"x": "a prompt"}, "tensor"),
        ({"direction": np.ones(3)}, "does not broadcast"),
        ({"direction": np.full(4, np.inf)}, "infinity"),
    ],
)
def test_bad_input(arguments, message):
    net = Calling(lambda m, z: m.last(m.first(z)), **linears("first", "last", "unused"))
    with pytest.raises(ca.CentroidAffinityError, match=message):
        ca.centroids(**{"model": net, "x": noise(2, 4), **arguments})

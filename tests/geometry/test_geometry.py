"""Softening, effective dimension and attribution, each against its definition."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from test_centroids import Calling, _seed, assert_same, gpt2, library_block, linears, noise  # noqa: F401
from torch import nn

import centroid_affinity as ca


def ramp(h, sharpness=2):
    return h * torch.special.ndtr(sharpness * h)


def written_into(h):
    h = h.clone()
    h.relu_()
    return h


@pytest.mark.parametrize(
    ("hard", "soft"),
    [
        (nn.ReLU(), ramp),
        (nn.ReLU(inplace=True), ramp),
        (F.relu, ramp),
        (torch.relu, ramp),
        (torch.relu_, ramp),
        (lambda h: F.relu(h, inplace=True), ramp),
        (lambda h: h.relu(), ramp),
        (written_into, ramp),
        (nn.LeakyReLU(0.2, inplace=True), lambda h: ramp(h) - 0.2 * ramp(-h)),
        (lambda h: F.leaky_relu_(h, 0.2), lambda h: ramp(h) - 0.2 * ramp(-h)),
        (nn.PReLU(4), lambda h: ramp(h) - 0.25 * ramp(-h)),
        (nn.ReLU6(), lambda h: ramp(h) - ramp(h - 6)),
        (F.relu6, lambda h: ramp(h) - ramp(h - 6)),
        (nn.Hardtanh(-2, 3), lambda h: ramp(h + 2) - ramp(h - 3) - 2),
        (nn.Hardsigmoid(), lambda h: (ramp(h + 3) - ramp(h - 3)) / 6),
        (nn.GELU(), F.gelu),
    ],
)
def test_every_spelling_is_softened(hard, soft):
    parts = {"act": hard} if isinstance(hard, nn.Module) else {}
    net = Calling(lambda m, z: getattr(m, "act", hard)(m.a(z)), **linears("a"), **parts)
    x = (4 * noise(50, 4)).requires_grad_()
    before, softened = net(x), ca.soften(net, sharpness=2)
    assert_same(softened(x), soft(net.a(x)))
    assert_same(ca.centroids(softened, x), torch.autograd.grad(soft(net.a(x)).sum(), x)[0])
    assert_same(ca.harden(softened)(x), ca.harden(net)(x))
    assert torch.equal(net(x), before)
    assert softened.state_dict().keys() == net.state_dict().keys()


@pytest.mark.parametrize("component", ["act@1", "a:b", "a:act@1"])
def test_only_the_component_is_softened(component):
    net = Calling(
        lambda m, z: m.act(m.b(m.act(m.a(m.act(z))))).relu(), act=nn.ReLU(), **linears("a", "b")
    )
    x, softened = noise(20, 4), ca.soften(net, component, sharpness=2)
    for model in (softened, softened, copy.deepcopy(softened)):
        assert_same(model(x), net.b(ramp(net.a(x.relu()))).relu())


def test_softening_a_torch_transformer_layer_escapes_its_fused_kernel():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    smooth = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval()
    smooth.load_state_dict(layer.state_dict())
    x = torch.randn(2, 3, 8)
    with torch.no_grad():
        torch.testing.assert_close(ca.soften(layer)(x), smooth(x))


def test_hardening_gpt2_gives_its_relu_twin():
    model, ids = gpt2(), torch.randint(20, (2, 4))
    twin = copy.deepcopy(model)
    twin.transformer.h[1].mlp.act = nn.ReLU()
    hard = ca.harden(model, "transformer.h.1.mlp")
    assert_same(hard(ids).logits, twin(ids).logits)
    change = (twin(ids).logits - model(ids).logits).norm() / model(ids).logits.norm()
    assert ca.drift(model, hard, ids) == pytest.approx(change.item())


def test_a_ball_is_uniform():
    offsets = (ca.ball(torch.ones(2, 3), 0.5, 4000, seed=1) - 1).flatten(1).double()
    lengths = offsets.norm(dim=1)
    assert stats.kstest((lengths / 0.5) ** 6, "uniform").pvalue > 0.001
    assert stats.kstest((offsets[:, 0] / lengths + 1) / 2, stats.beta(2.5, 2.5).cdf).pvalue > 0.001


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(2, 3, 30, 5), (4, 6, 40), (9, 1)])
def test_effective_dimension_is_its_formula(shape, dtype):
    clouds = (3 + noise(*shape) * torch.logspace(0, -2, shape[-1])).to(dtype)
    points = clouds.double().numpy()
    spread = np.linalg.svd(points - points.mean(-2, keepdims=True), compute_uv=False)
    expected = np.exp(stats.entropy(spread, axis=-1))
    np.testing.assert_allclose(ca.effective_dimension(clouds), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_rounding_adds_no_dimensions(dtype):
    line = noise(128, 1) * noise(300) + noise(300)
    assert ca.effective_dimension(line.to(dtype)) == 1
    assert ca.effective_dimension(line[:1].expand(128, -1).to(dtype)) == 0


def test_affinity_is_the_dimension_of_the_centroids_in_a_ball():
    net = nn.Sequential(nn.Linear(2, 8), nn.GELU(), nn.Linear(8, 8), nn.GELU()).double()
    area = ca.affinity_map(net, ((0, 1), (2, 5)), "2:3", resolution=3, n=16, seed=2).to_frame()
    for x, y, dimension in area.itertuples(index=False):
        around = ca.ball(torch.tensor([x, y]).double(), 0.4, 16, seed=2)
        expected = ca.effective_dimension(ca.centroids(net, around, "2:3"))
        assert dimension == pytest.approx(expected.item(), rel=1e-4)


def by_pruning(model, x, component, reader, *, axis=1, direction=None):
    """Eq. 1 as written: cut each neuron's outgoing weights in `reader`, and differentiate again."""

    def flat_centroids(net):
        sites = [component, component]  # a hook keeps the closed form out of the reference
        with net.get_submodule(reader).register_forward_hook(lambda *_: None):
            return ca.centroids(net, x, sites, direction=direction)[component].flatten(1)

    mu, scores = flat_centroids(model), []
    for neuron in range(model.get_submodule(reader).weight.shape[axis]):
        pruned = copy.deepcopy(model)
        pruned.get_submodule(reader).weight.data.select(axis, neuron).zero_()
        scores.append((mu - flat_centroids(pruned)).norm(dim=1) / mu.norm(dim=1))
    return torch.stack(scores, 1)


def attribution_case(name):
    """A model, its input, the component, `layer`, the module that reads it, and that one's axis."""
    if name in ("plain", "gated"):
        block = library_block("timm" if name == "plain" else "llama").double()
        return block, noise(3, 2, 8), None, None, "fc2" if name == "plain" else "down_proj", 1
    if name.startswith("transformer"):
        x = {"input_ids": torch.randint(20, (2, 4)), "attention_mask": torch.ones(2, 4).tril(2)}
        return gpt2(), x, name, "transformer.h.0.mlp.act", "transformer.h.0.mlp.c_proj", 0
    if name == "convolutional":
        layers = [nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        net = nn.Sequential(*layers, nn.Conv2d(5, 3, 2), nn.SiLU())
        return net.double(), noise(3, 2, 8, 8), None, "2", "4", 1
    if name == "shared activation":
        parts = {"act": nn.GELU(), **linears("a", "b")}
        inner = Calling(lambda m, z: m.act(z + m.b(m.act(m.a(m.act(z))))), **parts)
        return nn.Sequential(inner.act, inner), noise(3, 4), "1", "1.act@2", "1.b", 1
    layers = [nn.Linear(4, 7), nn.GELU(), nn.Linear(7, 6), nn.GELU(), nn.Linear(6, 8), nn.Tanh()]
    return nn.Sequential(*layers).double(), noise(3, 4), "1:5", "3", "4", 1


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("plain", "gated", "deep", "convolutional", "shared activation"),
        *("transformer.h.0.mlp", "transformer.h.0", "transformer.h.0:transformer.h.1"),
    ],
)
def test_attribution_equals_pruning(name, directed):
    model, x, component, layer, reader, axis = attribution_case(name)
    v = torch.randn_like(ca.capture(model, x, component).outputs) if directed else None
    expected = by_pruning(model, x, component, reader, axis=axis, direction=v)
    options = {"layer": layer, "direction": v}
    assert expected.max() > 0.01
    assert_same(ca.neuron_attribution(model, x, component, **options, per_point=True), expected)
    assert_same(ca.neuron_attribution(model, x, component, **options), expected.mean(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net, x: ca.neuron_attribution(net, x), "set layer to one of '1', '3', '5'"),
        (lambda net, x: ca.neuron_attribution(net, x, "0:2", layer="3"), "no tensor of neurons"),
        (lambda net, x: ca.neuron_attribution(net, x, layer="1:3"), "one module"),
        (lambda net, x: ca.neuron_attribution(net, x[0], "0:2"), "batch"),
        (lambda net, x: ca.soften(net, sharpness=0), "sharpness"),
        (lambda net, x: ca.soften(net, "9"), "Unknown component"),
        (lambda net, x: ca.ball(x, -1, 5), "radius"),
        (lambda net, x: ca.effective_dimension(x[0]), "shape"),
        (lambda net, x: ca.effective_dimension(x / 0), "infinity"),
        (lambda net, x: ca.affinity(net, x, space="embedding"), "Unknown space"),
        (lambda net, x: ca.affinity_map(net, ((1, 0), (0, 1))), "bounds"),
        (lambda net, x: ca.affinity_path(net, x[0], x), "must be equal"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ca.InputError, match=message):
        call(*attribution_case("deep")[:2])


def test_a_softened_prelu_follows_slopes_that_are_loaded_into_it():
    softened, h = ca.soften(nn.PReLU(), sharpness=2), noise(9, 4)
    softened.load_state_dict({"weight": torch.tensor([0.5]).to(h)}, assign=True)
    assert_same(softened(h), ramp(h) - 0.5 * ramp(-h))
    assert_same(ca.harden(softened)(h), F.leaky_relu(h, 0.5))

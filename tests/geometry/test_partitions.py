"""Exact partitions, against the model itself, autograd, SciPy and counting formulas."""

import copy
from itertools import pairwise
from math import comb

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial import ConvexHull, Voronoi
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import generator, seeded
from centroid_affinity.geometry import cutting, partitions


class Net(nn.Module):
    """`function(x, *parts)` as a float64 model."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.double().eval()

    def forward(self, x):
        return self.function(x, *self.parts)


def linear(weight, bias):
    layer = nn.Linear(2, len(bias)).double()
    layer.weight.data, layer.bias.data = (torch.as_tensor(v).double() for v in (weight, bias))
    return layer


def mlp(*widths, seed=0, activation=nn.ReLU):
    with seeded(seed):
        layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1]).double()


def random_points(found, n=1000):
    low, high = found.bounds.T
    return low + (high - low) * torch.rand(n, 2, generator=generator(1), dtype=torch.float64)


def outputs(model, found, points):
    with torch.no_grad():
        return model(found.inputs(points)).reshape(len(points), -1)


def length(segments):
    return float(segments.diff(dim=1).norm(dim=2).sum())


def check(model, found, tolerance=1e-9):
    """The regions tile the box, and the model is their map at random points and near vertices."""
    box = float(found.bounds.diff().prod())
    assert found.areas.min() > 0 and float(found.areas.sum()) == pytest.approx(box, rel=1e-10)
    points = random_points(found)
    expected = outputs(model, found, points)
    slack = tolerance * float(expected.abs().max())
    torch.testing.assert_close(found(points), expected, rtol=0, atol=slack)
    region = torch.repeat_interleave(torch.tensor([len(p) for p in found.polygons]))
    near = torch.cat(found.polygons).lerp(found.interior_points[region], 1e-3)
    mapped = (found.slopes[region] @ near[..., None])[..., 0] + found.offsets[region]
    torch.testing.assert_close(mapped, outputs(model, found, near), rtol=0, atol=slack)
    outlines = sum(float((p - p.roll(1, 0)).norm(dim=1).sum()) for p in found.polygons)
    assert 2 * length(found.edges) + 2 * float(found.bounds.diff().sum()) == pytest.approx(outlines)


@pytest.mark.parametrize("n", [1, 3, 10, 60])
def test_generic_lines_give_the_known_count(n):
    angles = (torch.arange(n) + torch.rand(n, generator=generator(n)) / 2) * torch.pi / n
    bias = 0.01 * torch.randn(n, generator=generator(0))
    model = nn.Sequential(linear(torch.stack([angles.cos(), angles.sin()], 1), bias), nn.ReLU())
    found = ca.partition(model, ((-50, 50), (-50, 50)))
    assert len(found) == 1 + n + comb(n, 2) and len(found.edges) == n**2
    check(model, found)


@pytest.mark.parametrize("seed", range(8))
def test_random_networks(seed):
    rng = np.random.default_rng(seed)
    model = mlp(2, *rng.integers(3, 24, rng.integers(1, 5)), rng.integers(1, 5), seed=seed)
    low = rng.uniform(-3, 0, 2)
    found = ca.partition(model, np.stack([low, low + rng.uniform(1, 5, 2)], 1))
    check(model, found)
    inside = found.interior_points
    torch.testing.assert_close(found.centroids, ca.centroids(model, inside))
    assert torch.equal(found.locate(inside), torch.arange(len(found)))
    hulls = [ConvexHull(polygon).volume for polygon in found.polygons]
    np.testing.assert_allclose(found.areas, hulls, atol=1e-12)

    patterns = torch.cat([ca.capture(model, inside, name).inputs > 0 for name in found.layers], 1)
    assert len(patterns.unique(dim=0)) == len(found)
    for index, name in enumerate(found.layers):
        middles = found.edges[found.edge_layers == index].mean(1)
        if len(middles):
            assert ca.capture(model, middles, name).inputs.abs().amin(1).max() < 1e-10


@pytest.mark.parametrize("seed", range(8))
def test_whole_number_weights_with_shared_lines_and_corners(seed):
    model, draw = mlp(2, 12, 8, 6, 3), generator(seed)
    for weight in model.parameters():
        weight.data = torch.randint(-1, 2, weight.shape, generator=draw).double()
    found = ca.partition(model)
    check(model, found)
    assert found.areas.min() > 1e-7


@pytest.mark.parametrize(("scale", "centre", "side"), [(1e-9, 0, 2), (1e9, 0, 2), (1, 1e4, 2)])
def test_units_do_not_matter(scale, centre, side):
    model = mlp(2, 12, 12, 1)
    expected = len(ca.partition(model))
    model[0].bias.data -= centre * model[0].weight.data.sum(1)
    for weight in model[0].parameters():
        weight.data *= scale
    model[2].weight.data /= scale
    found = ca.partition(model, [(centre - side, centre + side)] * 2)
    assert len(found) == expected
    check(model, found, 1e-8)


def test_a_region_too_thin_for_any_grid_is_found():
    model = nn.Sequential(linear([[1, 0], [1, 0]], [0, 1e-8]), nn.ReLU())
    assert float(ca.partition(model).areas.min()) == pytest.approx(4e-8, rel=1e-6)


def in_place(h):
    h = h.clone()
    h[:, :3].relu_()
    h[:, 3:] += h[:, :3]
    h[h < -0.3] = 0
    return h.clamp_(max=0.4)


def top(h, **options):
    values, places = h.topk(3, **options)
    return torch.zeros_like(h).scatter(1, places, values)


KINKS = {
    "leaky": F.leaky_relu,
    "steep leaky": lambda h: F.leaky_relu(h, 3.0),
    "prelu": lambda h: F.prelu(h, torch.linspace(-1, 2, 6).double()),
    "rrelu": F.rrelu,
    "relu6": lambda h: F.relu6(8 * h),
    "hardtanh": F.hardtanh,
    "hardsigmoid": lambda h: F.hardsigmoid(4 * h),
    "softshrink": F.softshrink,
    "abs": torch.abs,
    "clamp": lambda h: h.clamp(-0.2, 0.3) + h.clamp_min(0.1) + h.clamp_max(-0.4),
    "pairs": lambda h: torch.maximum(h, h.roll(1, 1)) - torch.minimum(h, h.flip(1)),
    "maxout": lambda h: h.view(-1, 2, 3).max(2).values.repeat(1, 3),
    "extremes": lambda h: h - h.amax(1, keepdim=True) + 2 * h.min(1, keepdim=True)[0],
    "where": lambda h: torch.where(h >= 0.1, h, 0.2 * h),
    "mask": lambda h: h * (h < 0.3).float(),
    "threshold": lambda h: F.threshold(h, 0.2, -1.0),
    "top set": lambda h: top(h, sorted=False),
    "bottom set": lambda h: top(h, largest=False),
    "top order": lambda h: h.topk(3).values.repeat(1, 2),
    "top of zeros": lambda h: top(h.relu(), sorted=False),
    "in place": in_place,
    "halves": lambda h: torch.cat([part.relu() for part in h.chunk(2, 1)][::-1], 1) / 3,
}


@pytest.mark.parametrize("name", KINKS)
def test_every_kink(name):
    with seeded(0):
        parts = nn.Linear(2, 6), nn.Linear(6, 6), nn.Linear(6, 2)
    model = Net(lambda x, a, b, c: c(KINKS[name](b(KINKS[name](a(x))))), *parts)
    found = ca.partition(model)
    assert len(found) > 3
    check(model, found, 1e-7 if name == "hardsigmoid" else 1e-9)


POOLS = {
    "max": lambda: nn.MaxPool2d(2),
    "overlapping": lambda: nn.MaxPool2d(3, 2, 1),
    "ragged": lambda: nn.MaxPool2d((2, 3), (3, 2), (1, 0), (2, 1), ceil_mode=True),
    "adaptive max": lambda: nn.AdaptiveMaxPool2d((2, 3)),
    "max in one dimension": lambda: nn.Sequential(nn.Flatten(2), nn.MaxPool1d(4)),
    "max in three dimensions": lambda: nn.Sequential(nn.Unflatten(1, (1, 2)), nn.MaxPool3d(2)),
    "mean": lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "adaptive mean": lambda: nn.AdaptiveAvgPool2d(2),
    "global mean": lambda: nn.AdaptiveAvgPool2d(1),
    "up": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.ConvTranspose2d(2, 1, 2)),
}


@pytest.mark.parametrize("pool_first", [False, True])
@pytest.mark.parametrize("name", POOLS)
def test_convolutions_and_pooling(name, pool_first):
    with seeded(0):
        norm, middle = nn.BatchNorm2d(2), [nn.ReLU(inplace=True), POOLS[name]()]
        for statistic in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            statistic.data.uniform_(0.1, 0.5)
        convolution = nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect")
        model = nn.Sequential(convolution, norm, *middle[:: -1 if pool_first else 1]).double()
        images = torch.randn(3, 1, 5, 4).double()
    found = ca.partition(model.eval(), through=images)
    torch.testing.assert_close(found.inputs(found.anchors), images)
    torch.testing.assert_close(torch.pdist(found.anchors), torch.pdist(images.flatten(1)))
    check(model, found)


def test_residual_blocks_in_small_batches(monkeypatch):
    from torchvision.models.resnet import BasicBlock

    with seeded(0):
        blocks = BasicBlock(2, 2), BasicBlock(2, 2), nn.MaxPool2d(3)
        model = nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(), nn.Linear(2, 3)).double()
        images = torch.randn(3, 2, 3, 3)
    found = ca.partition(model, through=images)
    assert found.layers == ["0.relu@0", "0.relu@1", "1.relu@0", "1.relu@1", "2"]
    check(model.eval(), found)
    for module in (cutting, partitions):
        monkeypatch.setattr(module, "BUDGET", 2**13)
    torch.testing.assert_close(
        ca.partition(model, through=images).areas.sort()[0], found.areas.sort()[0]
    )


def test_the_largest_of_many_makes_a_voronoi_diagram():
    sites = torch.rand(40, 2, generator=generator(0)).double() * 4 - 2
    scores = linear(2 * sites, -sites.square().sum(1))
    found = ca.partition(Net(lambda x, scores: scores(x).amax(1), scores))
    assert len(found) == 40
    corners = torch.from_numpy(Voronoi(sites).vertices)
    corners = corners[corners.abs().amax(1) < 2]
    assert (corners[:, None] - found.edges.flatten(0, 1)).norm(dim=2).amin(1).max() < 1e-10
    assert length(ca.partition(scores).boundary) == pytest.approx(length(found.edges))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.abs().sum(1) - 1, 4 * 2**0.5),
        (lambda x: x[:, 0].relu() - (-x[:, 0]).relu(), 4),  # along a neuron's own edge
        (lambda x: x[:, 0].relu(), 4),
        (lambda x: x[:, 0].abs(), 0),  # touches zero, and never crosses
        (lambda x: x.relu(), 2 * 2**0.5 + 2),  # the tie where both are zero goes to the first
        (lambda x: torch.where(x[:, 0] > 0, x[:, 1] - 1, x[:, 1] + 1), 6),  # along a jump
        (lambda x: x[:, 0] + 9, 0),
    ],
)
def test_boundaries_of_known_length(function, expected):
    assert length(ca.partition(Net(function)).boundary) == pytest.approx(expected)


@pytest.mark.parametrize("classes", [1, 5])
def test_a_path_changes_class_where_it_crosses_the_boundary(classes):
    model = mlp(2, 24, 24, classes, seed=3)
    model[-1].bias.data -= model(torch.rand(500, 2, generator=generator(0)).double() * 4 - 2).mean(
        0
    )
    found, x, crossings = ca.partition(model), torch.linspace(-2, 2, 8001).double(), 0
    (x0, y0), (x1, y1) = found.boundary.permute(1, 2, 0)
    for y in torch.linspace(-1.9, 1.9, 12).double():
        scores = outputs(model, found, torch.stack([x, y.expand_as(x)], 1))
        predicted = scores.argmax(1) if classes > 1 else (scores[:, 0] > 0).long()
        met = (x0 + (x1 - x0) * (y - y0) / (y1 - y0))[(y0 - y) * (y1 - y) < 0].sort().values
        torch.testing.assert_close(met, x[:-1][predicted.diff() != 0], rtol=0, atol=5e-4)
        crossings += len(met)
    assert crossings > 5


def test_until_stops_before_a_softmax():
    model = nn.Sequential(*mlp(2, 8, 8, 3), nn.Softmax(1))
    with pytest.raises(ca.InputError, match=r"'5' \(Softmax\).*until"):
        ca.partition(model)
    check(model[:5], ca.partition(model, until="4"))
    assert ca.partition(model, until="1").layers == ["1"]
    assert len(ca.partition(model, until="0")) == 1


@pytest.mark.parametrize("smooth", [nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.Hardswish])
def test_smooth_layers_are_refused_by_name_and_hardening_helps(smooth):
    model = mlp(2, 8, 1, activation=smooth)
    with pytest.raises(ca.InputError, match=rf"'1' \({smooth.__name__}\).*ca.harden"):
        ca.partition(model)
    check(ca.harden(model), ca.partition(ca.harden(model)), 1e-7)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * x.flip(1), "'mul'"),
        (lambda x: 1 / (x + 5), "'reciprocal'"),
        (lambda x: x / (x.sum() + 9), "'div'"),
        (lambda x: x @ x.T, "'mm'"),
        (lambda x: F.layer_norm(x, [2]), "layer_norm"),
        (lambda x: F.instance_norm(x[None]), "batch_norm"),
        (lambda x: x.long() + x, "not known to be piecewise affine"),
        (lambda x: x if x.sum() > 0 else -x, "branches"),
        (lambda x: x[x > 0].sum(), "branches"),
        (lambda x: x + 9 * torch.rand(2), "random"),
        (lambda x: x + torch.tensor(x.tolist()), "cannot be recorded"),
        (lambda x: torch.ones(1, 2), "does not depend"),
        (lambda x: (x * torch.nan).relu(), "NaN"),
    ],
)
def test_other_refusals(function, message):
    with pytest.raises(ca.InputError, match=message):
        ca.partition(Net(function))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": (-2, 2)}, "bounds must be"),
        ({"bounds": ((2, -2), (0, 1))}, "bounds must be"),
        ({"bounds": ((0, torch.inf), (0, 1))}, "infinity in bounds"),
        ({"through": torch.ones(2, 2)}, "three inputs"),
        ({"through": 3}, "three inputs"),
        ({"through": [[0, 0], [1, 1], [3, 3]]}, "one line"),
        ({"through": torch.eye(3)}, "cannot take"),
        ({"until": "11"}, "Unknown"),
        ({"until": "0:1"}, "one module"),
        ({"max_regions": 0}, "max_regions"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ca.CentroidAffinityError, match=message):
        ca.partition(mlp(2, 4, 1), **arguments)


def test_a_wider_input_needs_a_plane_and_points_must_be_in_the_box():
    with pytest.raises(ca.InputError, match="through"):
        ca.partition(mlp(5, 4, 1))
    with pytest.raises(ca.InputError, match="outside"):
        ca.partition(mlp(2, 4, 1)).locate([[0, 2.1]])


def test_the_cap_is_exact_and_stops_a_huge_partition():
    model = mlp(2, 8, 8, 1)
    n = len(ca.partition(model))
    assert len(ca.partition(model, max_regions=n)) == n
    with pytest.raises(ca.InputError, match="max_regions"):
        ca.partition(model, max_regions=n - 1)
    with pytest.raises(ca.InputError, match="max_regions=2,000"):
        ca.partition(mlp(2, 50_000, 1), max_regions=2000)  # about a billion regions


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_and_the_caller_are_left_alone(dtype):
    model = nn.Sequential(*mlp(2, 8, 8), nn.BatchNorm1d(8), nn.ReLU()).to(dtype).train()
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        found = ca.partition(model)
    assert model.training and torch.equal(rng, torch.get_rng_state())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    check(model.double().eval(), found)


def test_a_torchvision_resnet():
    from torchvision.models import resnet18

    with seeded(0):
        model, images = resnet18(num_classes=3).double().eval(), torch.randn(3, 3, 16, 16)
    found = ca.partition(model, ((0, 0.05), (0, 0.05)), through=images)
    points = random_points(found, 20)
    assert len(found) > 5 and float(found.areas.sum()) == pytest.approx(0.05**2)
    torch.testing.assert_close(found(points), outputs(model, found, points), rtol=0, atol=1e-11)

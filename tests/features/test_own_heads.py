"""The embedding of a hand-written model: what its classifier reads, or a backbone's output."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import generator, seeded

X, Y = torch.randn(12, 1, 6, 6, generator=generator(0)), torch.arange(12) % 3


class Net(nn.Module):
    """`end(self, hidden)` gives the output. `fc2` is defined first, and runs last."""

    def __init__(self, end, width=3):
        super().__init__()
        with seeded(0):
            self.fc2, self.end = nn.Linear(8, width), end
            self.conv1, self.fc1 = nn.Conv2d(1, 2, 3), nn.Linear(32, 8)
            self.matrix = nn.Parameter(torch.randn(8, width))

    def hidden(self, x):
        return self.fc1(self.conv1(x).relu().flatten(1)).relu()

    def forward(self, x):
        return self.end(self, self.hidden(x))


def plain(net, h):
    return net.fc2(h)


def assert_embedding(model, data, expected):
    rows = ca.extract(model, data, spaces="embedding")["embedding"]
    torch.testing.assert_close(rows.tensor(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("end", "width", "data"),
    [
        (plain, 3, (X, Y)),
        (plain, 3, (X, [*"abc"] * 4)),
        (plain, 5, (X, 2 * Y)),
        (lambda net, h: net.fc2(h).relu() / 2, 3, (X, Y)),
        (lambda net, h: net.fc2(h).sigmoid().squeeze(1), 1, (X, Y % 2)),
        (lambda net, h: {"logits": net.fc2(h)}, 3, (X, Y)),
        (lambda net, h: F.log_softmax(net.fc2(h), dim=1), 10, (X, Y)),
        (lambda net, h: net.fc2(h).softmax(1), 3, X),
    ],
)
def test_a_classifier_gives_what_its_last_layer_reads(end, width, data):
    model = Net(end, width)
    assert_embedding(model, data, model.hidden(X))


def test_so_do_a_sequential_and_a_convolution_that_is_pooled():
    with seeded(0):
        mlp = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 3))
        pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        cnn = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 3, 1), *pool)
    assert_embedding(mlp, (X, Y), mlp[:3](X))
    assert_embedding(cnn, (X, Y), cnn[:2](X).mean((2, 3)))
    assert_embedding(cnn, X, cnn(X))


@pytest.mark.parametrize(
    ("end", "width", "data"),
    [
        (plain, 16, (X, Y)),
        (lambda net, h: h, 3, (X, Y)),
        (lambda net, h: h, 3, X),
        (lambda net, h: F.normalize(net.fc2(h)), 16, X),
        (lambda net, h: h + net.fc2(h), 8, X),
    ],
)
def test_a_backbone_gives_its_output(end, width, data):
    model = Net(end, width)
    assert_embedding(model, data, model(X))


def test_with_nothing_to_go_by_the_refusal_names_both_ways_out():
    model = Net(plain)
    with pytest.raises(ca.InputError, match=r"component='fc2' and spaces='inputs'.*component=''"):
        ca.extract(model, X, spaces="embedding")
    for name, space, truth in [("fc2", "inputs", model.hidden(X)), ("", "activations", model(X))]:
        torch.testing.assert_close(ca.extract(model, X, name, spaces=space)[space].tensor(), truth)


def test_a_classifier_that_is_no_module_is_refused():
    with pytest.raises(ca.InputError, match=r"looks like logits.*component"):
        ca.extract(Net(lambda net, h: h @ net.matrix), (X, Y), spaces="embedding")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_so_is_one_in_torchscript():
    model = nn.Sequential(nn.Flatten(), torch.jit.script(nn.Linear(36, 3)))
    with pytest.raises(ca.InputError, match=r"looks like logits.*component"):
        ca.extract(model, (X, Y), spaces="embedding")

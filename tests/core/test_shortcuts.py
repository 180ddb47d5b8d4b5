"""A model gives the same results with the bfloat16 shortcuts as under autocast alone."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from centroid_affinity.core.devices import autocast, seeded
from centroid_affinity.core.kernels import Shortcuts, _Layers, onednn_takes

CPU = torch.device("cpu")
with seeded(0):
    X = torch.randn(4, 9, 24)


@pytest.fixture
def layer():
    with seeded(1), torch.no_grad():
        yield nn.Linear(24, 40)


def assert_as_autocast(run, shortcuts=None):
    with (shortcuts or Shortcuts()).at("bfloat16", CPU):
        found = run()
    with autocast("bfloat16", CPU):
        expected = run()
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert (found - expected).norm() <= torch.finfo(found.dtype).eps * expected.norm()


@pytest.mark.parametrize(
    "x", [X, X[0], X[0, 0], X[:0], X[:, :0], X[None], X.transpose(0, 1), X[:, 0], X.bfloat16()]
)
def test_any_shape_and_layout(layer, x):
    assert_as_autocast(lambda: layer(x))
    assert_as_autocast(lambda: F.linear(input=x, weight=layer.weight))


def test_weights_that_change_are_followed(layer):
    shortcuts = Shortcuts()
    assert_as_autocast(lambda: layer(X), shortcuts)
    layer.weight.neg_()
    assert_as_autocast(lambda: layer(X), shortcuts)
    layer.weight.data = layer.weight.flip(0)
    assert_as_autocast(lambda: layer(X), shortcuts)
    layer.weight.data.sign_()
    assert_as_autocast(lambda: layer(X), shortcuts)


def test_a_part_that_asks_for_more_precision_gets_it(layer):
    def exact():
        with autocast("float32", CPU):
            return layer(X)

    assert_as_autocast(exact)
    assert_as_autocast(lambda: layer.double()(X.double()))


def test_gradients_pass_through(layer):
    def gradient():
        with torch.enable_grad():
            x = X.clone().requires_grad_()
            return torch.autograd.grad(layer(x).sum(), x)[0]

    def tangent():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(X, X))).tangent

    assert_as_autocast(gradient)
    assert_as_autocast(tangent)
    assert_as_autocast(lambda: torch.func.jvp(layer, (X,), (X,))[1])


def test_weights_made_in_inference_mode():
    with seeded(1), torch.inference_mode():
        layer = nn.Linear(24, 40)
        assert_as_autocast(lambda: layer(X))


@pytest.mark.skipif(not onednn_takes(torch.bfloat16), reason="needs a CPU with bfloat16")
def test_only_parameters_are_kept_and_only_while_there_is_room(layer):
    linear, other = _Layers(room=3 * layer.weight.numel()), nn.Parameter(-layer.weight)
    with autocast("bfloat16", CPU):
        for weight in (2 * layer.weight, layer.weight, other, layer.weight):
            torch.testing.assert_close(linear(X, weight), F.linear(X, weight))
    assert [id(weight) for weight in linear.kept] == [id(layer.weight)]


def test_a_compiled_model_stays_one_graph(layer):
    compiled = torch.compile(nn.Sequential(layer, nn.GELU()), backend="eager", fullgraph=True)
    assert_as_autocast(lambda: compiled(X))


def test_onednn_may_be_held_to_older_instructions():
    script = (
        "import torch; from centroid_affinity.core.kernels import affine, laid_out;"
        "x = torch.ones(3, 5).bfloat16(); assert (affine(x, laid_out(x, 3)) == 5).all()"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)

"""The dense product with and without torch's private operators, and a model read in bfloat16."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import seeded
from centroid_affinity.core.kernels import affine, cpu_has_bfloat16, onednn_takes


def relative_error(found, exact):
    return float((found - exact).norm() / exact.norm())


@pytest.fixture
def undecided():
    onednn_takes.cache_clear()
    yield
    onednn_takes.cache_clear()


def pretend(monkeypatch, name, instructions):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("name", "instructions", "expected"),
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel Xeon", "AVX512", False)],
)
def test_float32_goes_to_onednn_only_where_mkl_leaves_avx512_unused(
    undecided, monkeypatch, name, instructions, expected
):
    pretend(monkeypatch, name, instructions)
    assert onednn_takes(torch.float32) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("missing", ["_linear_pointwise", "_is_mkldnn_bf16_supported"])
def test_the_public_product_serves_where_an_operator_is_missing(
    undecided, monkeypatch, missing, dtype
):
    names = {"_linear_pointwise", "_is_mkldnn_bf16_supported"} - {missing}
    others = SimpleNamespace(**{name: getattr(torch.ops.mkldnn, name, None) for name in names})
    monkeypatch.setattr(torch.ops, "mkldnn", others)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True, raising=False)
    pretend(monkeypatch, "AMD EPYC", "AVX512")
    with seeded(0):
        x, weight, bias = (torch.randn(*size).to(dtype) for size in ([9, 24], [40, 24], [40]))
    exact = x.double() @ weight.double().T + bias.double()
    assert not onednn_takes(torch.bfloat16)
    assert relative_error(affine(x, weight, bias), exact) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("has_it", [False, True])
def test_the_public_list_of_instructions_serves_where_the_question_is_missing(monkeypatch, has_it):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it}, False)
    assert cpu_has_bfloat16() == has_it


def test_onednn_may_be_held_to_older_instructions():
    script = (
        "import torch; from centroid_affinity.core.kernels import affine;"
        "x = torch.ones(3, 5).bfloat16(); assert (affine(x, x) == 5).all()"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def in_bfloat16(model, x):
    options = {"spaces": "activations", "precision": "bfloat16", "device": "cpu"}
    return ca.extract(model, x, "0", batch_size=4, **options)["activations"].tensor()


class Pruned(nn.Linear):
    """A layer that silences its last outputs, through `.data`, for batches that are negative."""

    def forward(self, x):
        self.weight.data[100:] = 0 if x.mean() < 0 else 0.1
        return super().forward(x)


def test_a_weight_that_changes_through_data_is_followed():
    with seeded(0):
        model, x = nn.Sequential(Pruned(128, 160)), torch.rand(16, 128)
    x[8:] *= -1
    exact = torch.cat([model(half) for half in x.split(8)]).detach()
    assert relative_error(in_bfloat16(model, x), exact) < 0.01


class Attention(nn.Module):
    def forward(self, x):
        query, key, value = x.view(-1, 3, 1, 32, 16).bfloat16().unbind(1)
        return F.scaled_dot_product_attention(query, key, value).flatten(1)


def test_attention_in_bfloat16_is_not_upset_by_an_offset_of_the_keys():
    with seeded(0):
        x = torch.randn(8, 3, 1, 32, 16)
        x[:, 1] += 30 * torch.randn(16)
    x = x.bfloat16().float()
    exact = F.scaled_dot_product_attention(*x.double().unbind(1)).flatten(1)
    assert relative_error(in_bfloat16(nn.Sequential(Attention()), x.flatten(1)), exact) < 0.01

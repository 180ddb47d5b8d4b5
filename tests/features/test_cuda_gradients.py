"""Gradients and logits from a GPU are the CPU's, with the model's own classifier or a head."""

import pytest
import torch
from torch import nn

from centroid_affinity.core.devices import seeded
from centroid_affinity.features.extraction import Extraction, Request
from centroid_affinity.features.tokens import TokenChoice

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize(("tokens", "target"), [("mean", "true"), ("all", 1), ("all", "predicted")])
def test_gradients_and_logits(tokens, target, has_head):
    with seeded(0):
        layers = [nn.Linear(4, 8), nn.GELU(), nn.Flatten(), nn.Linear(40, 3), nn.Softmax(1)]
        net, head = nn.Sequential(*layers), nn.Linear(40, 3) if has_head else None
        data = torch.randn(12, 5, 4), [n % 3 for n in range(12)]
    spaces = ["activations", "centroids", "gradients", "logits"]
    request = Request(
        "0:1", spaces, TokenChoice(tokens), target=target, head=head, centre_rows=True
    )
    cpu, gpu = (Extraction(net, data, request, device).run() for device in ("cpu", "cuda"))
    for space in spaces:
        torch.testing.assert_close(gpu[space].tensor(), cpu[space].tensor(), atol=1e-3, rtol=1e-2)
    assert all(weight.is_cpu and weight.grad is None for weight in net.parameters())

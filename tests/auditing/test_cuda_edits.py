"""Edits that are made on one device give the same results on another."""

import copy

import pandas as pd
import pytest
import torch
import transformers

import centroid_affinity as ca
from centroid_affinity.auditing.loss_recovery import spliced_loss
from centroid_affinity.core.devices import seeded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_an_edit_follows_its_model(tmp_path):
    with seeded(0):
        net = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
        x = torch.randn(200, 6)
    data, table = (x, (x[:, 0] > 0).long()), pd.DataFrame({"mark": x[:, 1] > 0})
    rows = ca.extract(net, data, "1", spaces="activations", device="cpu")["activations"]
    sae = ca.fit_sae(rows, n_atoms=6, k=2, steps=20, device="cpu")
    plain = ca.steer(ca.erase(net, data, table, "mark", device="cpu"), sae, {0: 0, 1: 2})

    there = ca.erase(copy.deepcopy(net).cuda(), data, table, "mark")
    there = ca.steer(there, copy.deepcopy(sae).cuda(), {0: 0, 1: 2})
    again = ca.load(there.edit.save(tmp_path)).apply_to(copy.deepcopy(net).cuda())
    for model in (there, again, copy.deepcopy(plain).cuda()):
        found = model(x.cuda())
        assert found.is_cuda and torch.allclose(found.cpu(), plain(x), atol=1e-3)
    assert torch.allclose(there.cpu()(x), plain(x), atol=1e-3)


def test_spliced_loss():
    config = transformers.GPT2Config(vocab_size=128, n_embd=8, n_layer=1, n_head=2)
    with seeded(0):
        model = transformers.GPT2LMHeadModel(config)
    texts, how = [f"text number {3**n}" for n in range(12)], {"transform": lambda t: [*t.encode()]}
    rows = ca.extract(model, texts, spaces="activations", tokens="all", device="cpu", **how)
    pca = ca.fit_dictionary(rows["activations"], "pca", n_atoms=4)
    plain, found = (spliced_loss(model, texts, pca, device=d, **how) for d in ("cpu", "cuda"))
    assert (found.spliced, found.zeroed) == pytest.approx((plain.spliced, plain.zeroed), abs=1e-3)

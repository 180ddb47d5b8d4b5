"""Slips that would give a plausible wrong number are caught, or give the right one."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import centroid_affinity as ca


@pytest.fixture
def net():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4))


@pytest.fixture
def x():
    return torch.randn(80, 4, generator=torch.Generator().manual_seed(1))


def test_splicing_uses_the_transform_that_a_models_function_returns(tmp_path, x):
    (tmp_path / "nets.py").write_text(
        "import torch\ndef build(): return torch.nn.Sequential(torch.nn.Identity()), torch.neg"
    )
    model, data = f"{tmp_path}/nets.py:build", (x, x.argmin(1))
    rows = ca.extract(model, data, "0", spaces="activations")["activations"]
    assert ca.spliced_accuracy(model, data, ca.fit_dictionary(rows, "pca", n_atoms=8)).original == 1


@pytest.mark.parametrize("other", [{"sharpness": 16}, {"direction": [1.0, 0, 0, -1]}])
def test_centroids_of_another_kind_are_warned_of(net, x, other):
    plain = ca.extract(net, x, sharpness=None)["centroids"]
    changed = ca.extract(net, x, **{"sharpness": None} | other)["centroids"]
    for fitted, given in ((plain, changed), (changed, plain)):
        with pytest.warns(ca.CentroidAffinityWarning, match=f"another {next(iter(other))}"):
            ca.fit_sae(fitted, steps=2).encode(given)


def test_a_store_and_a_dictionary_never_share_a_folder(net, x, tmp_path):
    rows = ca.extract(net, x, out=tmp_path / "store")["activations"]
    sae = ca.fit_sae(rows, steps=2, out=tmp_path / "sae")
    for write in (
        lambda: sae.save(tmp_path / "store"),
        lambda: ca.fit_sae(rows, steps=2, out=tmp_path / "store"),
        lambda: ca.extract(net, x, out=tmp_path / "sae"),
    ):
        with pytest.raises(ca.InputError, match="already holds"):
            write()
    assert ca.load(tmp_path / "sae").atoms.equal(sae.atoms)
    assert ca.load(tmp_path / "store")["activations"].tensor().equal(rows.tensor())


def test_a_transcoder_is_no_concept_bank(x):
    transcoder = ca.fit_transcoder(x, -x, steps=2)
    with pytest.raises(ca.InputError, match="transcoder"):
        ca.fit_cbm(x, x.argmax(1), None, "posthoc", bank=transcoder)


def test_a_sweeps_plot_keeps_the_default_setting():
    table = pd.DataFrame({"steps": [0, None], "space": "centroids", "r2_held_out": [0.4, 0.7]})
    ax = ca.plots.sweep(table, "steps")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "default"]
    assert list(ax.lines[0].get_ydata()) == [0.4, 0.7]


@pytest.mark.filterwarnings("ignore:There are .* live atoms")
def test_an_audit_of_texts_has_an_explorer_and_says_that_it_is_directed(net):
    draw = np.random.default_rng(0)
    texts = ["".join(draw.choice(list(letters), 6)) for letters in ["abc", "cde"] * 30]

    class Letters(nn.Sequential):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)

    model = Letters(nn.Embedding.from_pretrained(torch.eye(5, 4)), net)
    result = ca.audit(
        model,
        (texts, [0, 1] * 30),
        component="1",
        spaces="centroids",
        direction=[1.0, 0, 0, -1],
        transform=lambda text: ["abcde".index(letter) for letter in text],
        steps=20,
    )
    assert "given direction" in ca.pages.audit_summary(result).markup
    assert re.search(r'"text":"[a-e]{6}"', ca.pages.audit_explorer(result).markup)
    with pytest.raises(ca.InputError, match="Did you mean 'centroids'"):
        result["centroid"]

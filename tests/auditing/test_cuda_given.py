"""A whole audit of given dictionaries, with its page, is on a GPU what it is on the CPU."""

import numpy as np
import pandas as pd
import pytest
import torch

import centroid_affinity as ca

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::centroid_affinity.CentroidAffinityWarning"),
]


def assert_alike(plain, found, out):
    for name, space in plain.spaces.items():
        columns = ["observed", "correlation", "rows", "probe"]
        assert np.allclose(found[name].concepts[columns], space.concepts[columns], atol=0.03)
        for metric in {"explained_variance", "loss_recovered"} & set(space.trained):
            expected = pytest.approx(space.trained[metric], abs=0.02, nan_ok=True)
            assert found[name].trained[metric] == expected
    assert "best_atom" in (found.save(out) / f"{name}-concepts.csv").read_text("utf-8")


def test_images_with_a_matryoshka_and_an_exported_dictionary(tmp_path):
    subject = ca.digit_network(marked=True), ca.digits(marked=True), ca.digit_concepts(marked=True)
    rows = ca.extract(*subject[:2], "mlp", spaces="activations", device="cpu")["activations"]
    size = {"n_atoms": 32, "k": 3, "steps": 30, "device": "cpu"}
    nested, topk = (
        ca.fit_sae(rows.split("train"), kind, **size) for kind in ("matryoshka", "topk")
    )
    given = {"nested": nested, "theirs": ca.export_dictionary(topk, tmp_path / "theirs")}
    plain, found = (
        ca.audit(*subject, given, precision="float32", device=device) for device in ("cpu", "cuda")
    )
    assert_alike(plain, found, tmp_path / "out")
    assert np.allclose(found["nested"].concepts.effect, plain["nested"].concepts.effect, atol=0.05)
    assert np.allclose(found.differences.low, plain.differences.low, atol=0.03)
    assert "data:image/webp" in (tmp_path / "out" / "audit.html").read_text("utf-8")
    assert nested.atoms.is_cpu and not next(subject[0].parameters()).is_cuda


def test_texts_with_a_dictionary_that_lies_on_the_gpu(tiny_gpt, tmp_path):
    draw = np.random.default_rng(0)
    table = pd.DataFrame({"label": draw.choice(["cat", "dog"], 120)})
    table["text"] = [" ".join([*draw.choice(["red", "not", "the"], 7), pet]) for pet in table.label]
    texts = tmp_path / "texts.csv"
    table.assign(red=table.text.str.count("red") > 2).to_csv(texts, index=False)
    rows = ca.extract(tiny_gpt, texts, "h.0", spaces="inputs", tokens="all", device="cpu")["inputs"]
    sae = ca.fit_sae(rows.split("train"), n_atoms=24, k=3, steps=50, device="cpu")
    plain, found = (
        ca.audit(tiny_gpt, texts, texts, {"mine": sae.to(d)}, precision="float32", device=d)
        for d in ("cpu", "cuda")
    )
    assert "loss_recovered" in found["mine"].trained
    assert_alike(plain, found, tmp_path / "out")

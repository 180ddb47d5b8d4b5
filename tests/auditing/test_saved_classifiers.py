"""A fine-tuned checkpoint that is given by its folder is judged on its own classifier."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf

import centroid_affinity as ca
from centroid_affinity.auditing.decisions import decision_spaces
from centroid_affinity.auditing.subject import Concepts, open_subject
from centroid_affinity.auditing.usage import judge_usage
from centroid_affinity.core.devices import seeded
from centroid_affinity.features.extraction import Request
from centroid_affinity.features.tokens import TokenChoice

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.3}
EYES, WORDS = SIZES | {"image_size": 8, "patch_size": 4}, SIZES | {"vocab_size": 12}
CONFIGS = {
    "ViTForImageClassification": lambda: hf.ViTConfig(intermediate_size=16, **EYES),
    "Dinov2ForImageClassification": lambda: hf.Dinov2Config(**EYES),
    "ResNetForImageClassification": lambda: hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]
    ),
    "BertForSequenceClassification": lambda: hf.BertConfig(intermediate_size=16, **WORDS),
    "GPT2ForSequenceClassification": lambda: hf.GPT2Config(eos_token_id=11, **WORDS),
}


def ids(text):
    return [1, *map(int, text.split())]


def saved(family, folder, n=12):
    """A classifier that is also in `folder`, its data, its concepts and how to read the data."""
    with seeded(0):
        model, x = getattr(hf, family)(CONFIGS[family]()).eval(), 0.2 * torch.randn(n, 3, 8, 8)
        wolf, snow = torch.arange(n) % 2, torch.rand(n) < 0.5
    model.save_pretrained(folder)
    table = pd.DataFrame({"snow": snow})
    if "Image" in family:
        x[:, 0] += wolf[:, None, None]
        x[:, 1] += snow[:, None, None]
        return model, (x, wolf), table, {}
    draw = np.random.default_rng(0)
    words = [
        [2 + y, *draw.integers(5, 11, 3)] + [4] * s
        for y, s in zip(wolf.tolist(), snow.tolist(), strict=True)
    ]
    data = [(" ".join(map(str, text)), y) for text, y in zip(words, wolf.tolist(), strict=True)]
    return model, data, table, {"transform": ids}


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_and_gradients_are_the_checkpoints_and_the_rows_stay_the_trunks(family, tmp_path):
    model, data, _, how = saved(family, tmp_path)
    spaces = ["activations", "gradients", "logits"]
    how |= {"tokens": "all" if how else "mean"}
    found, whole = (ca.extract(net, data, spaces=spaces, **how) for net in (tmp_path, model))
    for space in spaces:
        torch.testing.assert_close(found[space].tensor(), whole[space].tensor())
    with seeded(0):
        trunk = hf.AutoModel.from_pretrained(tmp_path)
    bare = ca.extract(trunk, data, spaces="activations", **how)["activations"]
    assert found["activations"].source == bare.source


def test_a_store_is_not_reused_for_another_head_on_the_same_trunk(tmp_path):
    model, data, _, _ = saved("ViTForImageClassification", folder := tmp_path / "model")
    ca.extract(folder, data, spaces="logits", out=tmp_path / "store")
    model.classifier.weight.data *= -1
    model.save_pretrained(folder)
    again = ca.extract(folder, data, spaces="logits", out=tmp_path / "store", overwrite=True)
    torch.testing.assert_close(again["logits"].tensor(), model(data[0]).logits.detach())


@pytest.mark.parametrize("family", [*CONFIGS][:2] + [*CONFIGS][3:4])
def test_the_third_verdict_is_that_of_the_loaded_classifier(family, tmp_path):
    model, data, table, how = saved(family, tmp_path, 160)
    rows = ca.extract(model, data, spaces="embedding", **how)["embedding"].tensor()
    snow = torch.tensor(table.snow)
    model.classifier.weight.data[1] += 3 * (rows[snow].mean(0) - rows[~snow].mean(0))
    model.save_pretrained(tmp_path)

    def usage_of(given):
        request = Request(None, "activations", TokenChoice(), **how)
        subject = open_subject(given, data, Concepts(table), request, "cpu", None)
        job = subject.job.derive(spaces=["activations", *decision_spaces(subject.job)])
        return judge_usage(job, job.run(), subject.targets, {})

    found, expected = usage_of(tmp_path), usage_of(model)
    assert not found.by_probe and found.erased == ["snow"]
    pd.testing.assert_frame_equal(found.concepts, expected.concepts, atol=1e-4)
    pd.testing.assert_frame_equal(found.erasure, expected.erasure)
    alone = ca.reliance(tmp_path, data, table, **how).loc["snow"]
    assert alone.classifier == "own"
    assert alone.effect == pytest.approx(expected.concepts.effect["snow"], abs=1e-4)


@pytest.mark.filterwarnings("error::centroid_affinity.CentroidAffinityWarning")
def test_edits_return_the_classifier(tmp_path):
    model, (x, wolf), table, _ = saved("Dinov2ForImageClassification", tmp_path / "model", 80)
    folder, data, part = tmp_path / "model", (x, wolf), "encoder.layer.0"
    rows = ca.extract(folder, data, part, spaces="activations")["activations"]
    sae = ca.fit_dictionary(rows, "pca", n_atoms=4)
    for given, inside in {None: None, part: f"dinov2.{part}"}.items():
        erased = ca.erase(folder, data, table, "snow", given)
        expected = ca.erase(model, data, table, "snow", inside)(x).logits
        again = ca.load(erased.edit.save(tmp_path / str(given))).apply_to(folder)
        torch.testing.assert_close(again(x).logits, expected)
    assert ca.reliance(erased, data, table, part).classifier["snow"] == "own"
    bare = ca.erase(hf.AutoModel.from_pretrained(folder), data, table, "snow")
    assert torch.equal(bare.edit.apply_to(folder)(x).pooler_output, bare(x).pooler_output)

    line = ca.atom_contributions(folder, data, sae, target=1, confirm=1).iloc[0]
    lost = (model(x).logits - ca.steer(folder, sae, {line.atom: 0})(x).logits).detach().diff()
    active = sae.encode(rows)[:, line.atom] != 0
    assert line.ablation == pytest.approx(float(lost[active][:32].mean()), abs=1e-4)


@pytest.mark.filterwarnings("ignore:The model is right on")
def test_a_dictionary_of_the_trunks_output_is_ablated_before_the_classifier(tmp_path):
    _, data, _, _ = saved("ViTForImageClassification", tmp_path, 40)
    rows = ca.extract(tmp_path, data, "", spaces="activations")["activations"]
    table = ca.atom_contributions(tmp_path, data, ca.fit_dictionary(rows, "pca", n_atoms=4))
    assert np.allclose(table.estimate[:5], table.ablation[:5], atol=1e-4)

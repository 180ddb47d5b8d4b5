"""Prompt attribution against weights cut by hand, and the circuit report."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from test_centroids import _seed, snapshot  # noqa: F401

import centroid_affinity as ca

PROMPT = "I climbed up the pear tree and picked a pear. I climbed up the apple tree and picked"

# Each has its last block, that block's output layer, its final norm, and the norm's linear part.
FAMILIES = {
    "gpt2": (
        "transformer.h.1.mlp",
        "c_proj",
        "transformer.ln_f",
        lambda g, u: g * u - (g * u).mean(),
    ),
    "llama": ("model.layers.1.mlp", "down_proj", "model.norm", lambda g, u: g * u),
    "gemma": ("model.layers.1.mlp", "down_proj", "model.norm", lambda g, u: (1 + g) * u),
    "phi3": ("model.layers.1.mlp", "down_proj", "model.norm", lambda g, u: g * u),
}


def small(family):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "vocab_size": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **ends)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model


def as_bytes(text):
    return list(text.encode())


@pytest.mark.parametrize("question", [(), ("x",), ("x", "y")], ids=["plain", "target", "rival"])
@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_ablations_are_those_of_cutting_the_weights(family, question):
    model, ids = small(family), torch.tensor([as_bytes("a b")])
    name, down, norm, linear_part = FAMILIES[family]
    before = snapshot(model)
    options = {"layer": 1, "n": 4, "confirm": 3, "tokenizer": as_bytes, "device": "cpu"}
    table = ca.prompt_attribution(model, "a b", *question, **options)
    assert snapshot(model) == before

    logits = model(ids).logits[0, -1].detach()
    one_hot = torch.eye(128)
    contrast = one_hot[ord("x") if question else logits.argmax()]
    contrast = contrast - (one_hot[ord("y")] if len(question) == 2 else 1 / 128)
    readout = contrast @ model.lm_head.weight
    v = linear_part(model.get_submodule(norm).weight, readout).detach() if question else 1
    points = ca.ball(ca.capture(model, ids, name).inputs[0, -1], 0.25, 4).requires_grad_()

    def centroids(net):
        return torch.autograd.grad((net.get_submodule(name)(points) * v).sum(), points)[0]

    mu = centroids(model)
    assert table.attrs["logit"] == pytest.approx(float(logits @ contrast), abs=1e-5)
    assert table["rank"].tolist() == list(range(1, len(table) + 1)) and table.percentile[0] == 100
    assert table.logit_change.notna().equals((table["rank"] <= 3) | (table.effect_rank <= 3))
    for line in table.head(3).itertuples():
        # In the last layer, a neuron's other positions cannot reach the last token.
        cut = copy.deepcopy(model)
        weight = cut.get_submodule(f"{name}.{down}").weight.data
        weight.select(0 if family == "gpt2" else 1, line.neuron).zero_()
        score = ((mu - centroids(cut)).norm(dim=1) / mu.norm(dim=1)).mean().item()
        change = ((cut(ids).logits[0, -1] - logits) @ contrast).item()
        assert line.attribution == pytest.approx(score, rel=1e-4)
        assert line.logit_change == pytest.approx(change, abs=1e-4)


def test_all_layers_are_each_layer():
    model, options = small("gpt2"), {"n": 4, "confirm": 64, "tokenizer": as_bytes}
    every = ca.prompt_attribution(model, "a b", ord("x"), **options)
    assert every.attribution.is_monotonic_decreasing and len(every) == 64
    for layer in (0, 1):
        one = ca.prompt_attribution(model, "a b", "x", layer=layer, **options)
        shared = one.columns.drop("effect_rank")  # which is across layers
        np.testing.assert_allclose(every[every.layer == layer][shared], one[shared], atol=1e-5)


def margin(model, family, prompt, target, rival, layer, scale):
    """The logit, with a layer's neurons at the last token multiplied by `scale`."""
    name, down = FAMILIES[family][:2]
    module = model.get_submodule(f"{name.replace('1', str(layer))}.{down}")

    def scaled(module, args):
        return torch.cat([args[0][:, :-1], args[0][:, -1:] * scale], 1)

    with module.register_forward_pre_hook(scaled):
        logits = model(torch.tensor([as_bytes(prompt)])).logits[0, -1]
    return logits[ord(target)] - (logits[ord(rival)] if rival else logits.mean())


@pytest.mark.parametrize("rival", ["y", None])
@pytest.mark.parametrize("family", FAMILIES)
def test_effects_and_ablations_over_prompts_are_those_of_scaling_the_neurons(family, rival):
    model, prompts, targets = small(family), ["a b", "c", "longer"], ["x", "z", "x"]
    options = {"n": 4, "tokenizer": as_bytes, "device": "cpu"}
    table = ca.prompt_attribution(model, prompts, targets, rival, confirm=3, **options)
    assert all(weight.grad is None for weight in model.parameters())
    questions, width = list(zip(prompts, targets, strict=True)), len(table) // 2

    def logit(layer, scale):
        return sum(margin(model, family, *one, rival, layer, scale) for one in questions) / 3

    ones = torch.ones(width, requires_grad=True)
    effects = torch.cat([torch.autograd.grad(logit(layer, ones), ones)[0] for layer in (0, 1)])
    in_order = table.sort_values(["layer", "neuron"])
    np.testing.assert_allclose(in_order.effect, effects, atol=1e-4)
    by_size = table.sort_values("effect_rank")
    assert by_size.effect.abs().is_monotonic_decreasing
    ablated = table.dropna(subset="logit_change")
    assert set(ablated.index) == {0, 1, 2, *by_size.index[:3]}
    for line in ablated.itertuples():
        change = logit(line.layer, torch.arange(width) != line.neuron) - logit(0, 1)
        assert line.logit_change == pytest.approx(change.item(), abs=1e-4)

    alone = [ca.prompt_attribution(model, *one, rival, **options) for one in questions]
    scores = [one.sort_values(["layer", "neuron"]).attribution for one in alone]
    np.testing.assert_allclose(in_order.attribution, np.mean(scores, 0), rtol=1e-5)
    assert table.attrs == {key: [one.attrs[key] for one in alone] for key in table.attrs}
    assert np.mean(table.attrs["logit"]) == pytest.approx(logit(0, 1).item(), abs=1e-5)


def test_effects_need_no_graph_from_the_caller():
    model = small("llama")
    expected = ca.prompt_attribution(model, "a b", n=2, tokenizer=as_bytes)
    with torch.inference_mode():
        frozen = copy.deepcopy(model).requires_grad_(False)
        found = ca.prompt_attribution(frozen, "a b", n=2, tokenizer=as_bytes)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_circuit_follows_a_neuron_that_only_the_effect_finds():
    model = small("gpt2")
    mlp, words = model.transformer.h[1].mlp, model.lm_head.weight.data
    message = model.transformer.ln_f.weight.data * (words[ord("x")] - words[ord("y")])
    mlp.c_proj.weight.data[9], mlp.c_fc.bias.data[9] = message / message.norm(), 8
    mlp.c_fc.weight.data[:, 9] = 0  # it always fires, and so is no part of any centroid
    result = ca.experiments.circuit(model, "a b", "x", "y", confirm=1, n=4, tokenizer=as_bytes)
    assert (result.setting["layer"], result.setting["neuron"]) == (1, 9)
    assert result.followed.directed_rank == 32
    changes = [
        margin(model, "gpt2", "a b", "x", "y", 1, torch.arange(32) != neuron).item()
        for neuron in result.neurons.neuron
    ]
    ablated = result.neurons.assign(true=np.array(changes) - result.setting["logit"]).dropna()
    np.testing.assert_allclose(ablated.logit_change, ablated.true, atol=1e-4)
    assert "the top 1 by effect move" in ca.pages.circuit_summary(result).markup


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "xy"}, "one token, and 'xy' is 2"),
        ({"target": ""}, "one token"),
        ({"target": 128}, "ids end at 127"),
        ({"rival": "x"}, "needs a target"),
        ({"target": "x", "rival": ord("x")}, "two different tokens"),
        ({"layer": 2}, "layers 0 to 1"),
        ({"prompt": ""}, "0 tokens"),
        ({"prompt": "a" * 1025}, "takes 1 to 1024"),
        ({"prompt": ["a", 1]}, "list of texts, not int"),
        ({"prompt": []}, "empty list"),
        ({"prompt": ["a", ""]}, "0 tokens"),
        ({"prompt": ["a", "b"], "target": ["x"]}, "one for each prompt"),
        ({"prompt": ["a", "b"], "target": ["x", None]}, "one for each prompt"),
        ({"tokenizer": None}, "Pass tokenizer="),
        ({"confirm": -1}, "confirm"),
        ({"model": torch.nn.Linear(2, 2)}, "AutoModelForCausalLM"),
        ({"model": "./no/such/folder"}, "Cannot load the model"),
    ],
)
def test_bad_input(arguments, message):
    usual = {"model": small("gpt2"), "prompt": "a b", "tokenizer": as_bytes}
    with pytest.raises(ca.CentroidAffinityError, match=message):
        ca.prompt_attribution(**{**usual, **arguments})


def test_the_report_on_a_saved_model(tmp_path):
    letters = {letter: number for number, letter in enumerate("Ġabcdefghijklmnopqrstuvwxyz<>$")}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path / "tiny")
    small("gpt2").save_pretrained(tmp_path / "tiny")
    parameters = {"model": str(tmp_path / "tiny"), "prompt": "<i>a $b", "target": "<", "n": 4}
    page = ca.run_report("circuit", tmp_path / "out", {**parameters, "confirm": 2}).read_text(
        "utf-8"
    )
    metrics = json.loads((tmp_path / "out/metrics.json").read_bytes())["metrics"]
    layer, neuron = metrics["setting"]["layer"], metrics["setting"]["neuron"]

    table = ca.prompt_attribution(**parameters, layer=layer, confirm=32)
    candidates = table.loc[[0, table.effect.idxmax()]]
    best = candidates.sort_values("logit_change").iloc[0]
    assert best.neuron == neuron and f"Neuron {neuron} of layer {layer}" in page
    assert metrics["followed"]["logit_change"] == pytest.approx(best.logit_change, abs=1e-5)
    assert "&lt;i&gt;a $b" in page and "<i>" not in page


def test_the_an_neuron_of_gpt2_large(data_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2-large")
    plain = ca.prompt_attribution(model, PROMPT, layer=31)
    assert len(plain) == 5120 and 892 in plain.neuron[:15].tolist()
    assert plain.attrs["target"] == " an"
    directed = ca.prompt_attribution(model, PROMPT, " an", " a", layer=31, confirm=1)
    assert directed.neuron[0] == 892 and directed.logit_change[0] < 0


def test_a_prompt_of_one_token():
    model, ids = small("llama"), torch.tensor([[ord("a")]])
    best = ca.prompt_attribution(model, "a", 1, 2, layer=0, confirm=1, tokenizer=as_bytes).iloc[0]
    before = model(ids).logits[0, 0]
    model.model.layers[0].mlp.down_proj.weight.data[:, int(best.neuron)] = 0
    change = (model(ids).logits[0, 0] - before).detach()
    assert best.logit_change == pytest.approx(float(change[1] - change[2]), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "message"), [("mixtral", "mixture of experts"), ("bloom", "more than one input")]
)
def test_other_architectures_are_refused(family, message):
    with pytest.raises(ca.InputError, match=message):
        ca.prompt_attribution(small(family), "a b", tokenizer=as_bytes)

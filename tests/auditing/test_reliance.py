"""Reliance on models whose truth is measured by painting a mark and taking it off."""

from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import centroid_affinity as ca
from centroid_affinity.auditing.decisions import NO_SPLITS, decision_spaces
from centroid_affinity.auditing.subject import Concepts, open_subject
from centroid_affinity.auditing.usage import judge_usage
from centroid_affinity.auditing.usage_page import usage_findings, usage_section
from centroid_affinity.core.devices import seeded
from centroid_affinity.data.digits import painted
from centroid_affinity.features.extraction import Request
from centroid_affinity.features.tokens import TokenChoice


def margin(logits, column):
    return (logits[:, column] - logits.mean(1)).detach() / (1 - 1 / logits.shape[1])


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_embedded_network_leans_on_the_dot_and_ignores_the_bar(seed):
    model, table = ca.digit_network(marked=True, seed=seed), ca.digit_concepts(marked=True)
    clean, data = ca.digits()["test"].tensors[0], ca.digits(marked=True)
    every = torch.ones(len(clean), dtype=torch.bool)
    bar, dot = (model(painted(clean, mask, ~mask)) - model(clean) for mask in (every, ~every))
    truth = float(margin(dot, 7).mean())
    assert truth > 5 and bar.mean(0).abs().max() < 0.05
    is_seven = torch.cat([split.tensors[1] for split in data.values()]).numpy() == 7
    odds = table.filter(like="painted").groupby(is_seven).mean()
    assert np.allclose(odds, [[0.15, 0.15], [0.7, 0.7]], atol=0.08)

    found = ca.reliance(model, data, table, "mlp")
    line = found.loc["painted dot"]
    assert line.used and line["class"] == "7" and line.low < truth < line.high
    assert not found.used[["painted bar", "coin flip", "loaded coin"]].any(skipna=False)
    assert found.used.dtype == "boolean" and found.attrs["samples"] == len(clean)


class TwoRoads(nn.Module):
    """Snow reaches the logit of class 1 by `road`, with an effect of 2, and around it, with 1."""

    def __init__(self):
        super().__init__()
        self.road, self.head = nn.Linear(6, 6, bias=False), nn.Linear(6, 2, bias=False)
        self.road.weight.data = torch.diag(torch.tensor([0.0, 2, 0, 0, 0, 0]))
        self.head.weight.data = torch.tensor([[0.0] * 6, [2, 1, 0, 0, 0, 0]])

    def forward(self, x):
        return self.head(x + self.road(x))


def wolves(n=800, odds=0.85):
    with seeded(0):
        wolf = torch.arange(n) % 2
        marks = (torch.rand(n, 2) < torch.where(wolf == 1, odds, 1 - odds)[:, None]).float()
        x = torch.cat([wolf[:, None], marks, torch.zeros(n, 3)], 1) - 0.5
        x += torch.randn(n, 6) * torch.tensor([0.3, 0.05, 0.05, 1, 1, 1])
    return (x, wolf), pd.DataFrame(marks.numpy(), columns=["snow", "trees"])


def test_effects_targets_groups_and_the_part_through_a_component():
    model, ((x, wolf), table) = TwoRoads().train(), wolves()
    found = ca.reliance(model, (x, wolf), table, "road")
    assert found.used.tolist() == [True, False] and set(found.classifier) == {"own"}
    assert np.allclose(found.loc["snow", ["effect", "through"]].tolist(), [3, 2], atol=0.15)
    assert model.training and all(w.requires_grad and w.grad is None for w in model.parameters())
    against = ca.reliance(model, (x, wolf), table, target=0).loc["snow"]
    assert against["class"] == "0" and against.effect == pytest.approx(-found.effect["snow"])
    own = ca.reliance(model, (x, wolf), table, "road", target="true").loc["snow"]
    assert own["class"] == "true" and abs(own.effect) < 0.5 and abs(own.through) < 0.5

    correct = pd.Series((model(x).argmax(1) == wolf).numpy())
    expected = correct.groupby([table.snow, wolf.numpy()]).mean()
    groups = pd.DataFrame(found.attrs["groups"]).query("concept == 'snow'")
    assert np.allclose(groups.accuracy, expected) and found.attrs["samples"] == 800
    assert found.worst_accuracy["snow"] == expected.min() and len(pd.concat([found, found])) == 4


def test_a_mark_in_one_corner_passes_through_a_feature_map():
    (_, wolf), table = wolves(400)
    with seeded(1):
        x, parts = 0.3 * torch.randn(400, 1, 6, 6), {"map": nn.Conv2d(1, 4, 3), "act": nn.Tanh()}
        model = nn.Sequential(OrderedDict(**parts, flat=nn.Flatten(), head=nn.Linear(64, 2)))
    mark = torch.zeros(6, 6)
    mark[:2, :2] = 1
    model.head.weight.data[1] += model[:3](mark[None, None])[0] - model[:3](0 * x[:1])[0]
    truth = float((model(x + mark) - model(x)).detach().diff().mean())
    data = x + torch.tensor(table.snow)[:, None, None, None] * mark, wolf
    line = ca.reliance(model, data, table, "map").loc["snow"]
    assert [line.effect, line.through] == pytest.approx([truth, truth], rel=0.15)


def test_a_probe_stands_in_and_is_judged_on_new_samples_only():
    (x, wolf), table = wolves(1200)
    blind = nn.Sequential(nn.Linear(6, 5, bias=False), nn.ReLU())
    blind[0].weight.data = torch.eye(6)[[0, 1, 3, 4, 5]]
    with pytest.warns(ca.CentroidAffinityWarning, match="probe stands in"):
        found = ca.reliance(blind, (x + 3, wolf), table, "0")
    assert found.used.tolist() == [True, False] and set(found.classifier) == {"probe"}
    assert found.attrs["samples"] < 400
    assert found.through["snow"] == pytest.approx(found.effect["snow"], rel=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "bear"}, "Unknown target 'bear'"),
        ({"component": "raod"}, "road"),
        ({"columns": ["sleet"]}, "sleet"),
        ({"data": wolves()[0][0]}, "no labels"),
    ],
)
def test_bad_input_is_refused_before_the_data_is_run(change, message):
    model, (data, table), seen = TwoRoads(), wolves(), []
    model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    with pytest.raises(ca.InputError, match=message):
        ca.reliance(model, **{"data": data, "concepts": table} | change)
    assert sum(seen) < 100


def test_contributions_are_what_steering_takes_away():
    model, ((x, wolf), _) = TwoRoads(), wolves(200)
    model.road.weight.data += 0.5
    rows = ca.extract(model, (x, wolf), "road", spaces="activations")["activations"]
    sae = ca.fit_sae(rows, n_atoms=6, k=2, steps=50)
    for target, columns in {"predicted": model(x).argmax(1), "true": wolf, 1: 0 * wolf + 1}.items():
        table = ca.atom_contributions(model, (x, wolf), sae, target=target, confirm=2)
        assert table.contribution.abs().is_monotonic_decreasing and table.ablation.count() == 2
        assert np.allclose(table.estimate[:2], table.ablation[:2], atol=1e-4)
        for atom, name, contribution in table.iloc[:, :3].itertuples(index=False):
            lost = margin(model(x) - ca.steer(model, sae, {atom: 0})(x), int(name))
            assert contribution == pytest.approx(float(lost[columns == int(name)].mean()), abs=1e-4)
    assert (table.contribution < 0).any() and (table.contribution > 0).any()


def audited(model, data, concepts, component, tokens=None, transform=None):
    request = Request(component, "activations", TokenChoice(tokens), transform=transform)
    subject = open_subject(model, data, Concepts(concepts), request, "cpu", None)
    job = subject.job.derive(spaces=["activations", *decision_spaces(subject.job)])
    rows = (features := job.run())["activations"]
    parts = {"a&b": (ca.fit_sae(rows.split("train"), n_atoms=8, k=2, steps=30), rows)}
    return judge_usage(job, features, subject.targets, parts), job, features, subject.targets


def test_the_audits_trial_of_erasing_is_what_erase_does():
    model, (data, table) = TwoRoads(), wolves(1600)
    usage, job, features, targets = audited(model, data, table, "road")
    alone = ca.reliance(model, data, table, "road")
    pd.testing.assert_frame_equal(usage.concepts[:1], alone[:1], rtol=0.02, check_flags=False)
    new = job.data.samples.in_split("held_out")

    for when, net in {"before": model, "after": ca.erase(model, data, table, "snow")}.items():
        right = (net(data[0]).argmax(1) == data[1])[new].numpy()
        worst = pd.Series(right).groupby([table.snow[new.numpy()].values, data[1][new].numpy()])
        expected = [right.mean(), worst.mean().min()]
        assert usage.erasure.loc[when, ["accuracy", "worst_accuracy"]].tolist() == expected
    assert usage.erasure.worst_accuracy.diff()["after"] > 0.3
    scores = model(data[0]).detach().diff()[:, 0].numpy()
    assert usage.unexplained == pytest.approx(np.var(scores - 3 * table.snow) / scores.var(), 0.1)

    stored = judge_usage(None, features, targets, {})
    assert stored.concepts.used.tolist() == [True, False] and stored.samples == new.sum()
    assert "Erasing was not tried" in usage_section(stored, None, "sample").markup


def test_a_concept_that_is_the_class_is_never_called_unused():
    for odds in (1.0, 0.99):
        usage, job, *_ = audited(TwoRoads(), *wolves(120, odds), "road")
        assert usage.concepts.used.isna().all() and usage.erasure is None
        ((claim, evidence),) = usage_findings(usage, "image")
        assert "cannot tell whether the model uses 'snow'" in claim and "the class" in evidence
        assert "the data cannot tell" in usage_section(usage, job.data, "image").markup


def test_without_logits_or_an_embedding_every_concept_is_na():
    _, job, _, targets = audited(TwoRoads(), *wolves(60), "road")
    usage = judge_usage(None, job.derive(spaces="activations").run(), targets, {})
    assert usage.concepts.used.isna().all() and "no logits" in usage_findings(usage, "sample")[0][1]
    assert "could not be judged" in usage_section(usage, None, "sample").markup


def test_the_page_says_what_it_could_not_judge():
    (x, wolf), table = wolves(120)
    one_class = ca.audit(
        TwoRoads(), (x, 0 * wolf), table, component="road", spaces="inputs", steps=20
    )
    assert "fewer than two" in one_class.usage.reason
    of_inputs = ca.audit(TwoRoads(), (x, wolf), table, component="road", spaces="inputs", steps=20)
    page = usage_section(of_inputs.usage, None, "sample").markup
    assert "have no contributions" in page and NO_SPLITS in page and "anywhere</i>" not in page
    by_place = replace(of_inputs.usage, by_place=True)
    assert "anywhere</i>" in usage_section(by_place, None, "sample").markup
    assert "anywhere" in usage_findings(by_place, "sample")[0][1]


def test_an_erasure_that_changes_nothing_says_so():
    usage, *_ = audited(TwoRoads(), *wolves(400), "road")
    same = usage.erasure.loc[["before"] * 2].set_axis(["before", "after"])
    assert "takes accuracy from" in usage_findings(usage, "image")[-1][0]
    assert "changes neither" in usage_findings(replace(usage, erasure=same), "image")[-1][0]


@pytest.mark.parametrize(
    ("ending", "reason"),
    [(lambda x, z: (x, z), "logits first"), (lambda x, z: z.argmax(1), "no scores")],
)
def test_a_classifier_that_hides_its_logits_is_told_how_to_show_them(ending, reason):
    class Hiding(TwoRoads):
        def forward(self, x):
            return ending(x + self.road(x), self.head(x))

    data, table = wolves(120)
    with pytest.raises(ca.InputError, match=reason):
        ca.extract(Hiding(), data, "road", spaces="gradients")
    usage, *_ = audited(Hiding(), data, table, "road")
    assert usage.by_probe and reason in usage.notes[0]


@pytest.mark.parametrize("family", ["BertForSequenceClassification", "BertModel"])
@pytest.mark.filterwarnings("ignore:A linear probe")
def test_texts(family):
    import transformers

    words, ((_, wolf), table) = ["[CLS]", "dog", "wolf", "<snow>", "trees", *"abcdef"], wolves(240)
    draw = np.random.default_rng(0)
    texts = [
        " ".join([words[1 + y], *draw.choice(words[5:], 3)] + ["<snow>"] * s + ["trees"] * t)
        for y, (s, t) in zip(wolf, table.to_numpy(int), strict=True)
    ]
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["intermediate_size"] = 16
    config = transformers.BertConfig(vocab_size=11, initializer_range=0.3, **sizes)
    with seeded(0):
        model = getattr(transformers, family)(config).eval()
    data, part = [*zip(texts, wolf.tolist(), strict=True)], "encoder.layer.0"
    part = "bert." * hasattr(model, "bert") + part

    def transform(text):
        return [0, *map(words.index, text.split())]

    usage, job, *_ = audited(model, data, table, part, "all", transform)
    alone = ca.reliance(model, data, table, part, transform=transform)
    assert np.allclose(usage.concepts.effect, alone.effect, atol=1e-3)
    assert usage.notes == [NO_SPLITS] * hasattr(model, "bert")
    page = usage_section(usage, job.data, "text").markup
    assert "&lt;snow&gt;" in page and "#space=a%26b&amp;atom=" in page and "image" not in page
    n_atoms = usage.examples["a&b"].atom.nunique()
    assert page.count("<mark>") == page.count("<q>") == 3 * n_atoms


def test_bias_tells_the_data_from_the_model():
    (x, wolf), table = wolves()
    result = ca.experiments.bias(
        TwoRoads(), (x, wolf), table, component="road", space="inputs", steps=50, umap=False
    )
    page = ca.pages.bias_summary(result).markup
    assert result.concepts.encoded.all() and result.usage.concepts.used.tolist() == [True, False]
    assert page.index("describes the data") < page.index("of the model depend on &#39;snow&#39;.")


def test_bias_takes_a_table_of_texts(tiny_gpt, tmp_path):
    (_, wolf), table = wolves(160)
    filler = np.random.default_rng(0).choice(["a", "the", "not"], (160, 6))
    texts = [
        " ".join([*words, ["cat", "dog"][y]] + ["red"] * int(snow))
        for words, y, snow in zip(filler, wolf, table.snow, strict=True)
    ]
    frame = pd.DataFrame({"text": texts, "label": wolf, "red": table.snow}).drop_duplicates("text")
    frame.to_csv(file := tmp_path / "texts.csv", index=False)
    result = ca.experiments.bias(tiny_gpt, file, file, steps=50, umap=False)
    page = ca.pages.bias_summary(result).markup
    assert result.concepts.encoded["red"] and "texts hold" in page and "image" not in page.lower()

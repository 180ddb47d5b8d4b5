"""Edits and spliced losses, against hooks written by hand and against the truth of made-up data."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

import centroid_affinity as ca
from centroid_affinity.auditing.effects import adjust
from centroid_affinity.auditing.eraser import fit_eraser
from centroid_affinity.auditing.erasing import erase
from centroid_affinity.auditing.loss_recovery import spliced_loss
from centroid_affinity.auditing.steering import steer
from centroid_affinity.core.devices import generator, seeded

pytestmark = pytest.mark.filterwarnings("error::centroid_affinity.CentroidAffinityWarning")
STORED = Path(__file__).parents[1] / "stored" / "v1"
IMAGES = torch.randn(24, 3, 8, 8, generator=generator(1))
TEXTS = ["abcdefg", "hgf", "aabbccdd", "dcba", "efefef", "ghab", "cc", "badge"]


def letters(text):
    return [1 + ord(letter) - ord("a") for letter in text]


def built(make):
    with seeded(0):
        return make().eval()


def mlp():
    parts = {"body": nn.Linear(8, 12), "act": nn.Tanh(), "head": nn.Linear(12, 2)}
    return nn.Sequential(OrderedDict(parts))


def cnn():  # its map is 6 × 6 × 6, so no shape tells the channels
    pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)]
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(inplace=True), nn.Conv2d(6, 6, 1), *pool)


def vit(name="vit_tiny_patch16_224", **options):
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 2, "num_classes": 2}
    return timm.create_model(name, **sizes | options)


def gpt():
    sizes = {"vocab_size": 10, "n_embd": 12, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    config = transformers.GPT2Config(**sizes, bos_token_id=9, eos_token_id=9, pad_token_id=0)
    return transformers.GPT2LMHeadModel(config)


class TokensFirst(nn.Module):
    """Its batch is the second axis, and its LSTM returns a tuple."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.lstm(x.flatten(1, 2).transpose(0, 1))[0].mean(0))


def rows_of(model, data, component, space="activations", **options):
    return ca.extract(model, data, component, spaces=space, **options)[space]


def steered_by_hand(dictionary, x, factors):
    codes = dictionary.encode(x)
    return x + sum((f - 1) * codes[:, [a]] * dictionary.atoms[a] for a, f in factors.items())


def marked(n=400, shape=(8,), seed=0):
    """Inputs with and without a mark, then data in which the mark goes with the class."""
    draw = generator(seed)
    labels = torch.arange(n) % 2
    has = torch.rand(n, generator=draw) < 0.2 + 0.6 * labels
    of_class, mark = torch.randn(2, *shape, generator=draw)
    per_sample = (n, *[1] * len(shape))
    plain = 0.1 * torch.randn(n, *shape, generator=draw) + 0.3 * labels.view(per_sample) * of_class
    x = plain + 0.3 * has.view(per_sample) * mark
    return plain, plain + 0.3 * mark, (x, labels), pd.DataFrame({"mark": has})


@pytest.fixture(scope="module")
def small():
    """A network, its data, their concepts, and an autoencoder of its hidden layer."""
    net, (_, _, data, table) = built(mlp), marked()
    return net, data, table, ca.fit_sae(rows_of(net, data, "act"), n_atoms=8, k=3, steps=30)


CASES = [
    (cnn, "2", "activations", "patches"),
    (cnn, "2", "inputs", "mean"),
    (cnn, "0", "activations", "flat"),
    (TokensFirst, "lstm", "activations", "last"),
    *[
        (lambda: vit(reg_tokens=1, depth=3), "blocks.1", space, tokens)
        for space in ("inputs", "activations")
        for tokens in ("cls", "patches", "all", "mean")
    ],
]


@pytest.mark.parametrize(("make", "component", "space", "tokens"), CASES)
def test_steering_moves_the_dictionarys_rows_and_no_others(make, component, space, tokens):
    model, factors = built(make), {0: 0.0, 1: 2.5}
    rows = rows_of(model, IMAGES, component, space, tokens=tokens)
    pca = ca.fit_dictionary(rows, "pca", n_atoms=4)
    steered = steer(model, pca, factors)
    after = rows_of(steered, IMAGES, component, space, tokens=tokens).tensor()
    assert torch.allclose(after, steered_by_hand(pca, rows.tensor(), factors), atol=1e-5)
    assert not torch.allclose(steered(IMAGES), model(IMAGES))
    assert torch.equal(steer(model, pca, {0: 1})(IMAGES), model(IMAGES))
    if component == "blocks.1":
        ends = [vars(ca.capture(m, IMAGES, component)) for m in (model, steered)]
        old, new = (end["inputs" if space == "inputs" else "outputs"] for end in ends)
        expected = {"cls": [0], "all": [*range(6)]}.get(tokens, [2, 3, 4, 5])
        assert (old != new).any(2).any(0).nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize("tokens", ["all", "mean", "last"])
def test_texts_are_steered_alike_alone_and_padded_on_either_side(tokens):
    model, options = built(gpt), {"transform": letters, "tokens": tokens}
    rows = rows_of(model, TEXTS, "transformer.h.0", **options)
    pca = ca.fit_dictionary(rows, "pca", n_atoms=4)
    steered = steer(model, pca, factors := {0: 3.0, 1: 3.0})
    after = rows_of(steered, TEXTS, "transformer.h.0", **options).tensor()
    assert torch.allclose(after, steered_by_hand(pca, rows.tensor(), factors), atol=1e-4)

    alone = steered(torch.tensor([[1, 2, 3]])).logits[0]
    ids = torch.tensor([[1, 2, 3, 0, 0], [0, 0, 1, 2, 3]])
    given = {"attention_mask": (ids > 0).long(), "position_ids": (ids - 1).clamp(min=0)}
    trunk = steered.lm_head(steered.transformer(ids, **given).last_hidden_state)
    for logits in (trunk, steered(ids, **given).logits):
        assert torch.allclose(logits[ids > 0], alone.repeat(2, 1), atol=1e-4)

    def of_length(n):
        return steered(torch.arange(n)[None] % 9).logits

    with ThreadPoolExecutor(4) as pool:
        at_once = [*pool.map(of_length, range(2, 18))]
    assert all(map(torch.allclose, at_once, map(of_length, range(2, 18))))


def test_generation_with_a_cache_steers_new_tokens_and_spares_the_start_token():
    model, site, prompt = built(gpt), "transformer.h.1", torch.tensor([[9, 1, 2]])
    options = {"transform": letters, "prepend_bos": True, "centre_rows": True}
    rows = rows_of(model, TEXTS, site, "inputs", tokens="all", **options)
    pca = ca.fit_dictionary(rows, "pca", n_atoms=4)
    steered = steer(model, pca, factors := {0: 3.0, 1: 3.0})
    old, new = (ca.capture(m, prompt, site).inputs[0] for m in (model, steered))
    means = old[1:].mean(1, keepdim=True)
    assert torch.equal(new[0], old[0])
    assert torch.allclose(
        new[1:], steered_by_hand(pca, old[1:] - means, factors) + means, atol=1e-5
    )

    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    run = steered.generate(prompt, output_logits=True, return_dict_in_generate=True, **settings)
    assert torch.allclose(torch.cat(run.logits), steered(run.sequences).logits[0, 2:-1], atol=1e-4)

    pooled = ca.fit_dictionary(
        rows_of(model, TEXTS, site, tokens="mean", **options), "pca", n_atoms=2
    )
    with pytest.raises(ca.InputError, match="use_cache=False"):
        steer(model, pooled, {0: 0}).generate(prompt, **settings)


@pytest.mark.parametrize("kind", ["topk", "vanilla", "jumprelu", "batchtopk", "pca"])
def test_the_gradient_of_a_steered_model_follows_the_codes(kind, small):
    net, (x, _), *_ = small
    rows = rows_of(net, x, "act")
    fit = ca.fit_dictionary if kind == "pca" else ca.fit_sae
    dictionary = fit(rows, kind, n_atoms=8, **{} if kind == "pca" else {"k": 3, "steps": 30})
    steered = steer(net, dictionary, dict.fromkeys(range(4), 3.0))
    x, step = x.clone().requires_grad_(), 1e-3 * torch.eye(8)[0]
    (slope,) = torch.autograd.grad(steered(x)[:, 0].sum(), x)
    measured = (steered(x + step) - steered(x - step))[:, 0] / 2e-3
    assert ((slope[:, 0] - measured).abs() < 2e-3).float().mean() > 0.9  # the rest cross a kink


def test_a_dictionary_without_a_record_of_its_rows():
    model = built(lambda: vit(reg_tokens=1))
    rows = rows_of(model, IMAGES, "blocks.0", tokens="patches")
    pca = ca.fit_dictionary(rows, "pca", n_atoms=4)
    expected = steer(model, pca, {0: 0})(IMAGES)
    pca.source = {"component": "blocks.0", "tokens": "patches"}
    with pytest.raises(ca.InputError, match="Pass data="):
        steer(nn.Sequential(OrderedDict(blocks=model.blocks)), pca, {0: 0})
    assert torch.equal(steer(model, pca, {0: 0}, data=IMAGES[:2])(IMAGES), expected)
    model.pretrained_cfg |= {"input_size": (3, 8, 8)}  # now it can prepare a stand-in
    assert torch.equal(steer(model, pca, {0: 0})(IMAGES), expected)

    net, x = built(mlp), IMAGES[:, 0, 0]
    atoms = torch.eye(12)[:3]
    wrapped = ca.as_dictionary(atoms=atoms, encode=lambda rows: rows[:, :3].relu())
    steered = steer(net, wrapped, {1: 0}, "act")
    assert torch.allclose(steered(x), net.head(steered_by_hand(wrapped, net[:2](x), {1: 0})))
    with pytest.raises(ca.InputError, match="cannot be saved"):
        steered.edit.save("never made")
    with pytest.raises(ca.InputError, match="rows of width 12"):
        steer(net, wrapped, {1: 0}, "head")(x)


def test_steering_refuses_bad_input(small):
    net, data, _, sae = small
    for factors in ({}, {8: 0}, {-1: 0}, {0: float("nan")}, [0], {"one": 0}, {0.5: 1}, {0: None}):
        with pytest.raises(ca.CentroidAffinityError, match="factors"):
            steer(net, sae, factors)
    for space in ("centroids", "gradients"):
        other = ca.fit_dictionary(rows_of(net, data[0], "act", space), "pca", n_atoms=2)
        with pytest.raises(ca.InputError, match=f"fitted on {space}"):
            steer(net, other, {0: 0})
    with pytest.raises(ca.InputError, match="Unknown component"):
        steer(net, sae, {0: 0}, "nowhere")
    with pytest.warns(ca.CentroidAffinityWarning, match="another model"), seeded(5):
        steer(mlp(), sae, {0: 0})
    span = ca.fit_dictionary(rows_of(net, data, "act:head", "inputs"), "pca", n_atoms=2)
    with pytest.raises(ca.InputError, match="component='act'"):
        steer(net, span, {0: 0})


def test_the_eraser_is_the_dual_basis_of_the_adjusted_patterns():
    from sklearn.covariance import ledoit_wolf

    draw = np.random.default_rng(0)
    classes = draw.integers(3, size=600)
    concepts = (draw.random((600, 3)) < 0.2 + 0.3 * classes[:, None]).astype(float)
    design = np.c_[concepts, np.eye(3)[classes]]
    spread = draw.random(20)
    rows = design @ draw.normal(size=(6, 20)) + draw.normal(size=(600, 20)) * spread + 9
    fitted = np.linalg.lstsq(design, rows)[0]
    patterns = np.r_[fitted[:3], fitted[4:] - fitted[3]]
    noise = ledoit_wolf(rows - design @ fitted, assume_centered=True)[0]
    precision = np.linalg.inv(noise)
    contrasts = np.r_[np.eye(6)[:3], np.eye(6)[4:] - np.eye(6)[3]]
    errors = contrasts @ np.linalg.inv(design.T @ design) @ contrasts.T
    gram = patterns @ precision @ patterns.T - np.trace(precision * spread**2) * errors
    readers = np.linalg.solve(gram, patterns @ precision)
    expected = rows - (rows - rows.mean(0)) @ readers[[2, 0]].T @ patterns[[2, 0]]

    found = fit_eraser(adjust(concepts, classes, [*"abc"]), rows, ["c", "a"])(torch.tensor(rows))
    assert np.allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(("n", "width"), [(600, 200), (200, 300)])
def test_the_eraser_removes_the_true_pattern_though_its_estimate_is_noisy(n, width):
    left, lost = [], []
    for draw in map(np.random.default_rng, range(10)):
        classes = np.arange(n) % 2
        mark = (draw.random(n) < 0.85) == classes
        pattern, of_class = 7 * (width / n) ** 0.5 * np.eye(width)[:2]
        noise = draw.normal(size=(n, width)) * np.r_[1, 1, 0.5 + draw.random(width - 2)]
        rows = np.outer(mark, pattern) + np.outer(classes, of_class) + noise
        eraser = fit_eraser(adjust(mark[:, None], classes, ["mark"]), rows, ["mark"])
        off, on, other = eraser(torch.tensor(np.stack([0 * pattern, pattern, of_class]))).numpy()
        left.append((on - off)[0] / pattern[0])
        lost.append((other - off)[0] / pattern[0])
    assert abs(np.mean(left)) < 0.04 and abs(np.mean(lost)) < 0.04


def test_erasing_a_concept_that_the_rows_lack_adds_no_noise():
    draw = np.random.default_rng(0)
    rows, new = draw.normal(size=(2, 400, 100))
    for mark in draw.random((10, 400, 1)) < 0.5:
        eraser = fit_eraser(adjust(mark, np.zeros(400), ["mark"]), rows, ["mark"])
        assert eraser(torch.tensor(new)).var() < 1.01 * new.var()


@pytest.mark.parametrize("n_classes", [19, 20, 60])
def test_the_eraser_does_little_harm_where_the_classes_fill_the_space(n_classes):
    draw = np.random.default_rng(0)
    classes, mark = np.arange(1200) % n_classes, draw.random((1200, 1)) < 0.5
    plain = draw.normal(size=(n_classes, 20))[classes] + 0.5 * draw.normal(size=(1200, 20))
    pattern = draw.normal(size=20)
    rows = plain + mark * pattern
    found = fit_eraser(adjust(mark, classes, ["mark"]), rows, ["mark"])(torch.tensor(rows)).numpy()
    ideal = plain + mark.mean() * pattern
    assert np.linalg.norm(found - ideal) < 0.8 * np.linalg.norm(rows - ideal)


def dino():
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.Dinov2Model(transformers.Dinov2Config(**sizes, image_size=8, patch_size=4))


@pytest.mark.parametrize(
    ("make", "component"),
    [
        (vit, None),
        (lambda: vit("deit_tiny_distilled_patch16_224"), None),
        (lambda: vit(num_classes=0), None),
        (dino, None),
        (cnn, None),
        (cnn, "1"),
    ],
)
def test_erasing_removes_the_marks_true_effect_and_keeps_the_class(make, component):
    model, (plain, with_mark, data, table) = built(make), marked(shape=(3, 8, 8))
    erased, labels = erase(model, data, table, "mark", component), data[1]

    def outputs(net, x):
        found = net(x)
        return found.last_hidden_state[:, 0] if make is dino else found

    def effects(net):
        off, on = outputs(net, plain), outputs(net, with_mark)
        return (on - off).mean(0), (off + on)[labels == 1].mean(0) - (off + on)[labels == 0].mean(0)

    (mark, of_class), (mark_after, class_after) = effects(model), effects(erased)
    assert mark_after.norm() < 0.2 * mark.norm()
    assert (class_after - of_class).norm() < 0.2 * of_class.norm() + 0.2 * mark.norm()
    if make is dino:
        assert torch.equal(erased(plain).pooler_output, outputs(erased, plain))


def test_erasing_never_sees_the_held_out_samples(small):
    net, (x, labels), table, _ = small
    table = table.set_axis([f"{split}/{n}" for split in ("train", "test") for n in range(200)])
    flipped = table.copy()
    flipped.iloc[200:] = ~flipped.iloc[200:]
    found = [
        erase(net, {"train": (x[:200], labels[:200]), "test": (held, labels[200:])}, marks, "mark")
        for held, marks in ((x[200:], table), (5 * x[200:], flipped))
    ]
    assert torch.equal(found[0](x), found[1](x))


def test_erasing_refuses_logits_that_it_would_leave_unchanged():
    class FeaturesFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(6, 5), nn.Linear(5, 2)

        def forward(self, x):
            features = self.body(x)
            return features, self.head(features)

    _, _, data, table = marked(shape=(6,))
    with pytest.raises(ca.InputError, match="logits first"):
        erase(built(FeaturesFirst), data, table, "mark")


def test_erasing_says_when_it_has_no_class_to_keep(small):
    net, (x, labels), table = small[:3]
    with pytest.warns(UserWarning, match="fewer than two classes"):
        erase(net, (x, 0 * labels), table, "mark")


def test_erasing_refuses_bad_input(small):
    net, data, table, _ = small
    table = table.assign(by_class=data[1].numpy(), twin=np.arange(400) % 3 == 0)
    table["other twin"] = table["twin"]
    for names, message in [
        ("marc", "Did you mean 'mark'"),
        ([], "names is empty"),
        (3, "names must be"),
        ("by_class", "never varies within a class"),
        ("twin", "told apart from 'other twin'"),
    ]:
        with pytest.raises(ca.CentroidAffinityError, match=message):
            erase(net, data, table, names)
    with pytest.raises(ca.InputTypeError, match="one name"):
        erase(net, data, table, "mark", ["act", "body"])


@pytest.fixture(scope="module")
def both(small):
    net, data, table, sae = small
    return steer(erase(net, data, table, ["mark"]), sae, {0: 0, 2: 2})


def test_an_edited_model_is_an_ordinary_module(small):
    net, (x, labels), table, sae = small
    net, sae = copy.deepcopy(net).train(), copy.deepcopy(sae)
    before = pickle.dumps(net)
    with torch.inference_mode():
        model = steer(erase(net, (x, labels), table, "mark"), sae, {0: 0, 2: 2})
    expected, sae.decoder.data = model(x), 0 * sae.decoder.data
    assert type(model) is type(net) and len(model) == 3 and model.training
    assert not torch.allclose(expected, net(x)) and len(model.edit.steps) == 2
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), expected)
    for dtype in (torch.float64, torch.bfloat16):
        found = copy.deepcopy(model).to(dtype)(x.to(dtype))
        assert found.dtype == dtype and (found - expected).abs().mean() < 0.01

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()
    assert not torch.equal(model.body.weight, net.body.weight)
    assert torch.equal(pickle.loads(before)(x), net(x)) and not hasattr(net, "edit")
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in net.modules())
    with pytest.raises(RuntimeError, match="edit_fingerprint"):
        net.load_state_dict(model.state_dict())


def test_an_edited_model_has_features_and_centroids_of_its_own(small, both, tmp_path):
    net, (x, _), _, sae = small
    rows_of(net, x, "head", out=tmp_path)
    with pytest.raises(ca.InputError):
        rows_of(both, x, "head", out=tmp_path)
    others = [
        rows_of(m, x[:4], "head") for m in (both, steer(net, sae, {0: 0}), steer(net, sae, {0: 2}))
    ]
    assert len({rows.source["weights"] for rows in others}) == 3
    x = x.clone().requires_grad_()
    assert torch.allclose(
        ca.centroids(both, x), torch.autograd.grad(both(x).sum(), x)[0], atol=1e-5
    )


def test_a_wrapped_model_stays_wrapped(small):
    net, data, table, _ = small
    erased = erase(nn.DataParallel(net), data, table, "mark", "module.act")
    assert isinstance(erased, nn.DataParallel)
    assert torch.equal(erased(data[0]).cpu(), erased.edit.apply_to(net)(data[0]))


def test_a_model_given_by_name_keeps_its_preprocessing(tiny_clip):
    pixels = torch.randint(256, (40, 20, 20, 3), dtype=torch.uint8, generator=generator(0))
    data = [(Image.fromarray(image.numpy()), n % 2) for n, image in enumerate(pixels)]
    table = pd.DataFrame({"mark": np.arange(40) % 3 == 0})
    erased = pickle.loads(pickle.dumps(erase(tiny_clip, data, table, "mark")))
    ((_, eraser),) = erased.edit.steps
    before, after = (rows_of(m, data, None, "embedding").tensor() for m in (tiny_clip, erased))
    assert torch.allclose(after, eraser(before), atol=1e-5) and not torch.allclose(after, before)
    assert len(erase(erased, data, table, "mark").edit.steps) == 2


def test_an_edit_is_applied_again_in_a_new_process(small, both, tmp_path):
    net, (x, _), *_ = small
    folder = both.edit.save(tmp_path / "edit")
    torch.save((net, x, both(x)), tmp_path / "case.pt")
    script = """
import torch, centroid_affinity as ca
net, x, expected = torch.load("case.pt", weights_only=False)
assert torch.equal(ca.load("edit").apply_to(net)(x), expected)"""
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", script], cwd=tmp_path, check=True
    )

    with pytest.raises(ca.InputError, match="overwrite=True"):
        both.edit.save(folder)
    with pytest.raises(ca.InputError, match=r"already holds edit\.json"):
        small[3].save(folder)
    steer(net, small[3], {0: 0}).edit.save(folder, overwrite=True)
    assert len(ca.load(folder).steps) == 1 and len([*folder.iterdir()]) == 2
    with seeded(5):
        for other in (mlp(), both):
            with pytest.warns(ca.CentroidAffinityWarning, match="other weights"):
                ca.load(folder).apply_to(other)
    with pytest.raises(ca.InputError, match="Unknown component"):
        ca.load(folder).apply_to(cnn())


def test_the_stored_edit_gives_what_it_gave():
    then = json.loads((STORED / "edit" / "expected.json").read_text())
    net = mlp()
    net.load_state_dict({name: torch.tensor(value) for name, value in then["weights"].items()})
    found = ca.load(STORED / "edit").apply_to(net)(torch.tensor(then["x"]))
    assert torch.allclose(found, torch.tensor(then["output"]), atol=1e-5)


@pytest.mark.parametrize(
    "damage",
    [
        lambda manifest: manifest.update(version=2),
        lambda manifest: manifest.pop("weights"),
        lambda manifest: manifest["steps"].reverse(),
        lambda manifest: manifest["steps"][0].update(kind="other"),
        lambda manifest: manifest["steps"][0]["place"].pop("width"),
        lambda manifest: manifest["steps"][0]["place"].update(tokens="some"),
        lambda manifest: manifest["steps"][0]["place"].update(width="12"),
        lambda manifest: manifest["steps"][1]["settings"].update(factors={"99": 0}),
    ],
)
def test_a_damaged_edit_is_refused(damage, tmp_path):
    path = shutil.copytree(STORED / "edit", tmp_path / "edit") / "edit.json"
    damage(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    with pytest.raises(ca.FormatError):
        ca.load(path.parent)


def loss_by_hand(model, texts, start, hook=None, on_inputs=False):
    """Hugging Face's own loss, one text at a time. `hook` changes all tokens but the `start`."""

    def changed(x):
        return torch.cat([x[0, : len(start)], hook(x[0, len(start) :])])[None] if hook else x

    block, total = model.transformer.h[1], 0
    if on_inputs:
        handle = block.register_forward_pre_hook(lambda _, args: (changed(args[0]), *args[1:]))
    else:
        handle = block.mlp.register_forward_hook(lambda _, args, output: changed(output))
    with handle, torch.no_grad():
        for ids in (torch.tensor([start + letters(text)]) for text in texts):
            total += float(model(ids, labels=ids).loss) * (ids.shape[1] - 1)
    return total / sum(len(start + letters(text)) - 1 for text in texts)


@pytest.mark.parametrize("foreign", [False, True])
def test_spliced_loss_is_that_of_hooks_written_by_hand(foreign, tmp_path):
    model, data = built(gpt), {"train": TEXTS[:4], "test": TEXTS[4:]}
    site = ("transformer.h.1", "inputs") if foreign else ("transformer.h.1.mlp", "activations")
    options = {"transform": letters, "prepend_bos": foreign, "centre_rows": foreign}
    pca = ca.fit_dictionary(rows_of(model, data, *site, tokens="all", **options), "pca", n_atoms=4)

    def rebuilt(x):
        mean = x.mean(1, keepdim=True) * foreign
        return pca(x - mean) + mean

    hooks = None, rebuilt, torch.zeros_like
    a, b, c = (loss_by_hand(model, TEXTS[4:], [9] * foreign, hook, foreign) for hook in hooks)
    model.save_pretrained(tmp_path)  # by name, it is opened without its head
    for given in (model, tmp_path):
        found = spliced_loss(given, data, pca, transform=letters)
        assert [found.original, found.spliced, found.zeroed] == pytest.approx([a, b, c], abs=1e-4)
    expected = (c - b) / (c - a) if c > a else float("nan")
    assert found.recovered == pytest.approx(expected, abs=1e-2, nan_ok=True)
    assert spliced_loss(model, data, pca, n_texts=1, transform=letters).tokens < found.tokens


def test_spliced_loss_refuses_what_has_no_next_token_loss():
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 10}
    bert = built(lambda: transformers.BertForMaskedLM(transformers.BertConfig(**sizes)))
    for model, data, site, tokens, message in [
        (bert, TEXTS, "bert.encoder.layer.0", "all", "from those before it"),
        (built(gpt).transformer, TEXTS, "h.0", "all", "with its head"),
        (built(gpt), TEXTS, "transformer.h.0", "mean", "one row for each text"),
        (built(cnn), IMAGES, "0", "all", "needs texts"),
    ]:
        transform = letters if data is TEXTS else None
        rows = rows_of(model, data, site, tokens=tokens, transform=transform)
        with pytest.raises(ca.InputError, match=message):
            spliced_loss(
                model, data, ca.fit_dictionary(rows, "pca", n_atoms=2), transform=transform
            )

"""Evaluation, probes and splicing, against scikit-learn and hooks written by hand."""

import tracemalloc
import warnings
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import generator, seeded
from centroid_affinity.core.rows import as_rows
from centroid_affinity.dictionaries import probes


def clusters(n, classes, seed):
    """Overlapping classes, sorted by class, far from zero and in uneven units."""
    centres, y = torch.randn(classes, 12, generator=generator(0)), torch.arange(n) * classes // n
    x = 0.5 * centres[y] + torch.randn(n, 12, generator=generator(seed))
    return 300 + x * torch.logspace(0, 1, 12), y


@pytest.fixture(scope="module")
def sae():
    return ca.fit_sae(clusters(2000, 4, 1)[0], n_atoms=64, k=4, steps=60)


def test_evaluation_sums_over_batches_before_it_divides(sae):
    x = clusters(20_000, 4, 2)[0]
    x[:9000] = 300 + 0.1 * (x[:9000] - 300)
    found, active = ca.evaluate(sae, x), (sae.encode(x) > 0).double()
    expected = r2_score(x.double(), sae(x).double(), multioutput="variance_weighted")
    assert found.explained_variance == pytest.approx(expected, abs=1e-5)
    assert found.active_atoms == pytest.approx(float(active.sum(1).mean()))
    assert found.dead_share == float((active.sum(0) == 0).double().mean())
    assert torch.allclose(found.firing.double(), active.mean(0))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("form", ["rows", "codes", "sparse"])
@pytest.mark.parametrize("classes", [2, 4])
def test_probes_reach_scikit_learns_optimum(sae, monkeypatch, classes, form, streamed):
    # Few rows make the penalty matter; many make several blocks.
    (x, y), (test, _) = (
        clusters(9000 if classes == 4 else 60, classes, 3),
        clusters(2000, classes, 4),
    )
    seen, new = (v if form == "rows" else sae.encode(v) for v in (x, test))
    scale = float(seen.double().var(0, correction=0).mean().sqrt())
    mean = seen.double().mean(0)
    reference = LogisticRegression(C=0.1, solver="newton-cholesky", tol=1e-9)
    guesses = reference.fit((seen - mean) / scale, 3 * y + 1).predict((new - mean) / scale)
    monkeypatch.setattr(probes, "_IN_MEMORY", 0 if streamed else 2**30)
    if form == "sparse":
        x, test = seen.to_sparse(), new.to_sparse()
    dictionary = sae if form == "codes" else None
    assert len(set(guesses)) == classes
    assert ca.probe_accuracy(x, 3 * y + 1, test, guesses, dictionary=dictionary) > 0.99


def test_a_streamed_probe_holds_neither_the_rows_nor_their_codes(sae, monkeypatch):
    monkeypatch.setattr(probes, "_IN_MEMORY", 0)
    peaks, reads = [], []
    for n in (17_000, 68_000):
        x, y = clusters(n, 2, 5)
        rows = replace(as_rows(x), _read=lambda index, x=x: reads.append(len(index)) or x[index])
        tracemalloc.start()
        ca.probe_accuracy(rows, y, rows, y, dictionary=sae)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        ca.evaluate(sae, rows)
    assert max(reads) <= 8192 and peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, 1, 0], "one per row"), ([0, 0, 0, 0], "only one class"), ([0, 1, -1, 0], "from 0 up")],
)
def test_probes_refuse_bad_labels(labels, message):
    with pytest.raises(ca.InputError, match=message):
        ca.probe_accuracy(torch.eye(4), labels, torch.eye(4), [0, 1, 0, 1])


IMAGES = torch.randn(160, 3, 8, 8, generator=generator(0))


def small_vit(seed=0):
    with seeded(seed):
        sizes = {"img_size": 8, "patch_size": 4, "depth": 2, "embed_dim": 8, "reg_tokens": 1}
        vit = timm.create_model("test_vit", num_classes=3, **sizes).eval()
        for weight in vit.parameters():
            nn.init.normal_(weight, std=0.6) if weight.ndim > 1 else None
    return vit


def labelled_by(model):
    with torch.no_grad():
        labels = model(IMAGES).argmax(1)
    parts = {"train": slice(60), "test": slice(60, None)}
    data = {name: torch.utils.data.TensorDataset(IMAGES[p], labels[p]) for name, p in parts.items()}
    data["train"].classes = ["a", "b", "c"]
    return data, labels[60:]


def accuracy_with(model, module, hook, labels):
    with module.register_forward_hook(lambda _, args, output: hook(output)), torch.no_grad():
        return float((model(IMAGES[60:]).argmax(1) == labels).double().mean())


@pytest.mark.parametrize("tokens", ["cls", "patches", "all", "mean"])
def test_splicing_changes_the_dictionarys_own_tokens(tokens):
    vit = small_vit()
    data, labels = labelled_by(vit)
    rows = ca.extract(vit, data, "blocks.0", spaces="activations", tokens=tokens)["activations"]
    pca = ca.fit_dictionary(rows, "pca", n_atoms=2)
    part = {"cls": slice(1), "all": slice(None)}.get(tokens, slice(2, None))

    def by_hand(change):
        def hook(output):
            old = output[:, part].mean(1, keepdim=True) if tokens == "mean" else output[:, part]
            output[:, part] += change(old.flatten(0, 1)).view_as(old) - old

        return accuracy_with(vit, vit.blocks[0], hook, labels)

    vit.train()
    with warnings.catch_warnings(action="error", category=ca.CentroidAffinityWarning):
        found = ca.spliced_accuracy(vit, data, pca, batch_size=64)
    assert vit.training and not any(m._forward_hooks or m._forward_pre_hooks for m in vit.modules())
    vit.eval()
    assert (found.readout, found.original) == ("logits", 1)
    assert found.agreement == found.spliced == by_hand(pca) < 1
    assert found.zeroed == by_hand(torch.zeros_like)


def test_splicing_the_second_call_of_a_layer_on_a_feature_map():
    with seeded(0):
        relu = nn.ReLU()
        layers = [nn.Conv2d(3, 6, 3), relu, nn.Conv2d(6, 6, 1), relu, nn.Flatten()]
        net = nn.Sequential(*layers, nn.Linear(216, 3, bias=False))
    data, labels = labelled_by(net)
    rows = ca.extract(net, data, "1@1", spaces="activations", tokens="patches")["activations"]
    pca = ca.fit_dictionary(rows, "pca", n_atoms=2)

    def hook(output):
        return pca(output.permute(0, 2, 3, 1).reshape(-1, 6)).view(-1, 6, 6, 6).permute(0, 3, 1, 2)

    with torch.no_grad():
        expected = (net[4:](hook(net[:4](IMAGES[60:]))).argmax(1) == labels).double().mean()
    assert ca.spliced_accuracy(net, data, pca).spliced == expected < 1


def test_a_model_without_the_right_head_is_read_by_a_probe():
    vit = small_vit()
    data, _ = labelled_by(vit)
    vit.reset_classifier(7)
    features = ca.extract(vit, data, "blocks.0", spaces=["activations", "embedding"])
    train, test = (features.split(name)["embedding"] for name in ("train", "test"))
    lossless = ca.fit_dictionary(features["activations"], "pca", n_atoms=16)
    found = ca.spliced_accuracy(vit, data, lossless)
    assert (found.readout, found.agreement) == ("probe", 1)
    assert found.original == ca.probe_accuracy(train, train.labels, test, test.labels)
    with pytest.raises(ca.InputError, match="readout='probe'"):
        ca.spliced_accuracy(vit, data, lossless, readout="logits")


@pytest.fixture(scope="module")
def two_blocks():
    data = labelled_by(small_vit())[0]
    return [ca.extract(small_vit(seed), data, ["blocks.0", "blocks.1"]) for seed in (0, 1)], data


@pytest.mark.parametrize("kind", ["pca", "topk"])
def test_rows_from_elsewhere_are_warned_about_even_after_saving(two_blocks, tmp_path, kind):
    (features, other_model), _ = two_blocks
    home = features["blocks.0", "activations"]
    fitted = ca.as_transformer(kind, n_atoms=4, steps=5).fit(home).dictionary_
    elsewhere = {
        "component": features["blocks.1", "activations"],
        "space": features["blocks.0", "centroids"],
        "model": other_model["blocks.0", "activations"],
    }
    folders = fitted.save(tmp_path / "saved"), ca.export_dictionary(fitted, tmp_path / "exported")
    for dictionary in (fitted, *map(ca.load, folders)):
        with warnings.catch_warnings(action="error"):
            dictionary.encode(home.split("test"))
        for noun, rows in elsewhere.items():
            with pytest.warns(ca.CentroidAffinityWarning, match=f"another {noun}"):
                dictionary.encode(rows)

    def probe(dictionary, rows):
        ca.probe_accuracy(rows, rows.labels, rows, rows.labels, dictionary=dictionary)

    for use in (ca.evaluate, ca.pooled_codes, ca.top_examples, probe):
        with pytest.warns(ca.CentroidAffinityWarning, match="another component"):
            use(fitted, elsewhere["component"])


def test_splicing_checks_where_the_dictionary_belongs(two_blocks):
    (features, _), data = two_blocks
    fits = {
        s: ca.fit_dictionary(features["blocks.0", s], "pca", n_atoms=4) for s in features.spaces
    }
    with pytest.warns(ca.CentroidAffinityWarning, match="another component"):
        ca.spliced_accuracy(small_vit(), data, fits["activations"], "blocks.1", batch_size=99)
    plain = ca.fit_dictionary(np.asarray(features["blocks.0", "activations"]), "pca", n_atoms=4)
    for dictionary, given, message in [
        (fits["centroids"], data, "fitted on centroids"),
        (plain, data, "Pass component"),
        (fits["activations"], IMAGES, "needs labels"),
        (fits["activations"], ["a cat", "a dog"], "holds texts"),
    ]:
        with pytest.raises(ca.InputError, match=message):
            ca.spliced_accuracy(small_vit(), given, dictionary)


def test_top_examples_rank_images_and_not_tokens(sae):
    x = clusters(9000, 4, 6)[0]
    rows = replace(as_rows(x), sample=torch.arange(9000) % 900, position=torch.arange(9000) // 900)
    strongest, position = sae.encode(x).view(10, 900, -1).max(0)
    atom = int((strongest > 0).sum(0).argmax())
    expected = strongest[:, atom].topk(5).indices
    found = ca.top_examples(sae, rows, 5, atoms=[atom])
    assert found["sample"].tolist() == expected.tolist()
    assert found.position.tolist() == position[expected, atom].tolist()

"""The DINOv2 experiment and its report, on a tiny transformer, and Imagenette's download."""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import timm
import torch
from scipy.spatial.distance import cdist
from torchvision.datasets import Imagenette, utils

import centroid_affinity as ca
from centroid_affinity.experiments import dino_experiment

TINY = {"ks": [2], "seeds": 1, "expansion": 2, "steps": 10, "cls_steps": 10, "probe_tokens": 3}
CLASSES = ["n01440764", "n03888257"]


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    root, draw = tmp_path_factory.mktemp("data") / "imagenette2-320", np.random.default_rng(0)
    for split, n in {"train": 12, "val": 5}.items():
        for label, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for index in range(n):
                pixels = draw.integers(0, 120, (20, 24 + index, 3)) + 130 * np.eye(3)[label]
                PIL.Image.fromarray(pixels.astype("uint8")).save(
                    root / split / name / f"{index}.JPEG"
                )
    return root


@pytest.fixture(scope="module")
def run(tiny_vit, photographs, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return ca.experiments.dino(tiny_vit, photographs, **TINY, timed_images=0, cache=cache), cache


def test_the_class_tokens_scores_follow_their_definitions(run, tiny_vit, photographs):
    result, cache = run
    features = ca.extract(tiny_vit, photographs, tokens="cls", precision="auto")
    stored = ca.load(cache / "features")
    rows = {space: stored[space][stored[space].position == 0] for space in stored.spaces}
    assert np.allclose(rows["activations"], features["activations"], atol=0.01)
    train, test = (rows["centroids"].split(name) for name in ("train", "val"))
    sae = ca.load(next(cache.glob("saes/cls-centroids-k2-seed0-*")))
    active, patterns = sae.encode(train) > 0, rows["activations"].split("train").tensor() > 0
    shared, alike = (1 - cdist(sets, sets, "jaccard") for sets in (active, patterns))
    pairs = (shared > 0) & ~np.eye(len(train), dtype=bool)  # so few images are all queries
    scores = result.to_frame().set_index(["tokens", "space"]).loc["cls", "centroids"]
    assert scores.median_ratio == pytest.approx(np.median(alike[pairs] / shared[pairs]))
    codes = sae.encode(train), sae.encode(test)
    assert scores.probe_accuracy == ca.probe_accuracy(codes[0], train.labels, codes[1], test.labels)
    assert torch.allclose(result.firing["cls", "centroids"][0], (codes[1] > 0).float().mean(0))


def test_both_spaces_are_probed_on_the_same_few_tokens(run):
    features = ca.load(run[1] / "features")
    one, other = (dino_experiment.Task.of(features[space], 3, seed=0) for space in features.spaces)
    assert torch.equal(one.seen.position, other.seen.position) and len(one.train) == 24 * 5
    assert one.seen.sample.unique(return_counts=True)[1].tolist() == [3] * 24
    assert not torch.isin(one.test.sample, one.train.sample).any()


def test_a_second_run_trains_nothing(run, tiny_vit, photographs, monkeypatch):
    result, cache = run
    monkeypatch.delattr(dino_experiment, "fit_sae")
    options = {"timed_images": 0, "cache": cache, "features": cache / "features"}
    again = ca.experiments.dino(tiny_vit, photographs, **TINY, **options)
    pd.testing.assert_frame_equal(again.to_frame(), result.to_frame())


def test_a_trial_with_other_settings_costs_the_cache_nothing(
    tiny_vit, photographs, tmp_path, monkeypatch
):
    options = {**TINY, "timed_images": 0, "cache": tmp_path}
    first = ca.experiments.dino(tiny_vit, photographs, **options)
    ca.experiments.dino(tiny_vit, photographs, **options | {"steps": 2, "images_per_class": 4})
    monkeypatch.delattr(dino_experiment, "fit_sae")
    again = ca.experiments.dino(tiny_vit, photographs, **options)
    pd.testing.assert_frame_equal(again.to_frame(), first.to_frame())


def test_both_recipes_stand_side_by_side(run, tiny_vit, photographs, tmp_path):
    alone, options = (
        run[0],
        {**TINY, "timed_images": 0, "cache": shutil.copytree(run[1], tmp_path / "c")},
    )
    both = ca.experiments.dino(tiny_vit, photographs, **options, recipes=["plain", "default"])
    pd.testing.assert_frame_equal(both.under("default").to_frame(), alone.to_frame())
    saes = [ca.load(folder) for folder in (tmp_path / "c").glob("saes/cls-centroids-*")]
    (plain,) = (sae for sae in saes if not sae.recipe.standardise)
    rows = ca.load(run[1] / "features")["centroids"].split("val")
    firing = (plain.encode(rows[rows.position == 0]) > 0).float().mean(0)
    assert len(saes) == 2 and torch.allclose(both.under("plain").firing["cls", "centroids"], firing)

    scores = pd.concat([both.to_frame().assign(seed=seed) for seed in range(3)])
    is_higher = (scores.space == "centroids") == (scores.recipe == "plain")
    scores["firing_entropy"] = 0.5 + 0.2 * is_higher + 0.01 * scores.seed
    parts = {
        name: part | {"_scores": scores[scores.recipe == name]}
        for name, part in both._by_recipe.items()
    }
    page = ca.pages.dino_summary(replace(both, _by_recipe=parts)).markup
    (claim,) = (line for line in page.split("<tr>") if "fire more uniformly" in line)
    assert ">only under the plain recipe<" in claim and "+0.200 (+0.177 to +0.223)" in claim


def test_refusals(run, tiny_vit, photographs):
    store, other = run[1] / "features", timm.create_model("test_vit")
    for changes, message in [
        ({"ks": []}, "ks is empty"),
        ({"ks": [99], "features": store}, "k is 99"),
        ({"recipes": ["theirs"]}, "Unknown recipe"),
        ({"seeds": 0}, "seeds must be"),
        ({"model": timm.create_model("test_resnet")}, "no class token"),
        ({"model": other, "features": store}, "another model"),
        ({"data": photographs / "val", "features": store}, "Give the same images"),
        ({"data": photographs / "val" / CLASSES[0]}, "two classes"),
        ({"features": store, "images_per_class": 3}, "images_per_class"),
    ]:
        with pytest.raises(ca.InputError, match=message):
            ca.experiments.dino(**{"model": tiny_vit, "data": photographs, **TINY, **changes})


@pytest.mark.parametrize(
    ("seconds", "verdict"), [([1.0, 1.05], "yes"), ([1.2, 1.3], "no"), ([1.0, 1.3], "cannot tell")]
)
def test_the_verdict_on_time_follows_the_timings(run, seconds, verdict):
    spaces = ["activations"] * 2 + ["centroids"] * 2
    timings = pd.DataFrame(
        {"space": spaces, "seconds": [1, 1, *seconds], "tokens": "cls", "images": 8}
    )
    last_claim = ca.pages.dino_summary(replace(run[0], timings=timings)).markup.split("<tr>")[-1]
    assert f">{verdict}<" in last_claim


def test_the_report(tiny_vit, photographs, tmp_path):
    given = {"model": tiny_vit, "data": photographs, "images_per_class": 6, "timed_images": 2}
    page = ca.run_report("dino", tmp_path, {**TINY, **given}).read_text("utf-8")
    metrics = json.loads((tmp_path / "metrics.json").read_text())["metrics"]
    assert (metrics["setting"]["training_images"], metrics["setting"]["held_out_images"]) == (
        12,
        10,
    )
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 4 and len(metrics["timings"]) == 12
    plain, ours = (f"{run['probe_accuracy']:.1%}" for run in metrics["scores"][:2])
    assert f"{ours} against {plain} at k = 2" in page and "It takes three seeds" in page
    assert page.count("data:image/png") == 3 and page.count("data:image/jpeg") == 6 * 11


def test_imagenette_arrives_whole_or_not_at_all(photographs, tmp_path, monkeypatch):
    archive, root, served = tmp_path / "archive.tgz", tmp_path / "root", []
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(photographs, photographs.name)
    url, content = Imagenette._ARCHIVES["320px"][0], archive.read_bytes()

    def retrieve(address, path):
        assert address.endswith("imagenette2-320.tgz")
        if (answer := served[-1]) is None:
            raise URLError("no network")
        Path(path).write_bytes(answer)

    monkeypatch.setitem(Imagenette._ARCHIVES, "320px", (url, utils.calculate_md5(archive)))
    monkeypatch.setattr(utils, "_get_redirect_url", lambda address, **_: address)
    monkeypatch.setattr(utils, "_urlretrieve", retrieve)
    for answer in (None, content[:-50]):
        served.append(answer)
        with pytest.raises(ca.NotFoundError, match=r"unpack imagenette2-320\.tgz"):
            ca.download_imagenette(root)
        assert not list(root.iterdir())
    served.append(content)
    assert ca.download_imagenette(root) == root / "imagenette2-320"
    served.append(None)
    assert ca.download_imagenette(root) == root / "imagenette2-320"
    assert len(list(root.rglob("*.JPEG"))) == 34 and len(list(root.iterdir())) == 1

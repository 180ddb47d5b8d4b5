"""`audit`, its page and its explorer, on small planted folders and on real photographs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

import centroid_affinity as ca

HOSTILE = ["<img src=x onerror=alert(1)>", "</script>$a_b$", "=1+1"]
CLASSES = ["<b>red", 'green & "co"', "blue's"]

pytestmark = pytest.mark.filterwarnings("ignore:There are .* live atoms")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each class is a square of its own colour, somewhere on a dark ground."""
    root, draw = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for channel, name in enumerate(CLASSES):
        (root / name).mkdir()
        for number in range(24):
            pixels = draw.integers(60, size=(32, 32, 3), dtype=np.uint8)
            row, column = draw.integers(16, size=2)
            pixels[row : row + 16, column : column + 16, channel] = 255
            Image.fromarray(pixels).save(root / name / f"<i>{channel}-{number}.png")
    return root


@pytest.fixture(scope="module")
def model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = timm.create_model("test_vit", img_size=32, patch_size=8, depth=2, embed_dim=16)
    net.pretrained_cfg = {**net.pretrained_cfg, "input_size": (3, 32, 32)}
    return net


@pytest.fixture(scope="module")
def result(model, folder):
    table = pd.DataFrame(np.eye(3), CLASSES, HOSTILE)
    return ca.audit(model, folder, table, tokens="mean", steps=150, precision="float32")


def test_scores_agree_with_the_public_functions(result):
    for name, space in result.spaces.items():
        train, test = (result.features.split(split)[name] for split in ("train", "test"))
        assert not set(train.sample.tolist()) & set(test.sample.tolist())
        accuracy = (space.cbm.predict(test) == test.labels).double().mean()
        assert space.scores["cbm_accuracy"] == accuracy and accuracy > 0.8
        expected = ca.align(space.sae, space.cbm, test).to_dict()
        assert {key: space.trained[key] for key in expected} == pytest.approx(expected)
        table = ca.calibrate(space.sae, space.cbm, test, geometric=False, train=train)
        pd.testing.assert_frame_equal(space.calibration.loc[table.index], table)


def test_summary_quotes_the_results(result):
    text = " ".join(map(" ".join, result.summary()))
    for name, space in result.spaces.items():
        assert f"{space.scores['cbm_accuracy']:.1%} on {name}" in text
        assert space.calibration.verdict["r2_held_out"] in result.summary()[0][0]


def test_too_few_rows_are_noted_and_two_failures_are_not_ranked(result, model, folder):
    wide = ca.audit(model, folder, tokens="mean", expansion=4, steps=5)
    assert any("64 atoms and only" in note for note in wide.notes)
    assert not any("by heart" in note for note in result.notes)

    scores = {"activations": -0.001, "centroids": -0.3}
    for name, space in wide.spaces.items():
        space.trained["r2_labels"] = scores[name]
    verdict, figures = wide.summary()[2]
    assert verdict.startswith("Neither") and "is 0.00 on activations" in figures


def test_what_is_saved_opens_and_names_stay_text(result, tmp_path):
    result.save(tmp_path)
    rows = result.features["centroids"]
    assert torch.equal(
        ca.load(tmp_path / "centroids-sae").encode(rows), result["centroids"].sae.encode(rows)
    )
    assert ca.load(tmp_path / "centroids-cbm").names == HOSTILE
    names = pd.read_csv(tmp_path / "centroids-concepts.csv").concept
    assert list(names) == [*HOSTILE[:2], "'=1+1"]


def test_without_a_table_the_classes_serve_and_the_page_says_so(model, folder):
    result = ca.audit(model, folder, spaces="embedding", steps=20)
    assert result["embedding"].cbm.names == sorted(CLASSES)
    assert "no concept table was given" in ca.pages.audit_summary(result).markup
    assert "data:image/jpeg" in ca.pages.audit_explorer(result).markup


def test_words_are_model_labelled(model, folder, tiny_clip, tmp_path):
    (tmp_path / "words.txt").write_text("red\nnull\n")
    options = {"word_model": tiny_clip, "spaces": "centroids", "steps": 20}
    result = ca.audit(model, folder, tmp_path / "words.txt", **options)
    assert result["centroids"].cbm.names == ["red", "null"]
    assert "model-labelled" in ca.pages.audit_summary(result).markup


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"component": "blocks.1.mpl"}, "Did you mean 'blocks.1.mlp'"),
        ({"k": 999}, "only 32 atoms"),
        ({"kind": "top_k"}, "Did you mean 'topk'"),
        ({"steps": 0}, "steps must be"),
        ({"concepts": pd.DataFrame({"a": [0, 1]}, ["x", "y"])}, "No row of the concept table"),
        ({"concepts": pd.DataFrame({"a": [1, 1, 1]}, CLASSES)}, "No concept varies"),
    ],
)
def test_bad_input_is_refused_before_extraction(model, folder, tmp_path, options, message):
    with pytest.raises(ca.InputError, match=message):
        ca.audit(model, folder, cache=tmp_path / "cache", **options)
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def page(result, tmp_path):
    """The explorer in Chromium. Any script error, dialog or request fails the test."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    pieces = ca.pages.audit_summary(result), ca.pages.audit_explorer(result)
    markup = "<!doctype html><meta charset=utf-8>" + "".join(p._repr_html_() for p in pieces)
    (path := tmp_path / "audit.html").write_text(markup, "utf-8")
    trouble = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page = browser.new_page(offline=True)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog), dialog.dismiss()))
        page.on("request", lambda r: r.url == path.as_uri() or trouble.append(r.url))
        page.goto(path.as_uri())
        yield page
        browser.close()
    assert not trouble


def test_explorer(page, result):
    names, title = page.locator(".list tbody td:first-child"), page.locator(".panel h3")
    assert sorted(names.all_inner_texts()) == sorted(HOSTILE)
    page.get_by_role("button", name="Centroids").click()
    space = result["centroids"]

    page.locator(".list th").get_by_text("R²").click()
    r2 = [
        float(x.replace("−", "-")) for x in page.locator(".list td:nth-child(2)").all_inner_texts()
    ]
    assert r2 == pytest.approx(sorted(space.concepts.observed, reverse=True), abs=0.006)

    page.get_by_label("Search").fill("SCRIPT")
    assert names.all_inner_texts() == [HOSTILE[1]]
    names.click()
    parts = space.compositions[space.compositions.concept == HOSTILE[1]]
    atom, weight = parts.atom.iloc[0], parts.weight.iloc[0]
    assert title.inner_text() == HOSTILE[1]
    assert f"Atom {atom}, weight {weight:.2f}" in page.locator(".panel").inner_text()

    atom = space.best_atoms[space.best_atoms.concept == HOSTILE[1]].atom.iloc[0]
    page.locator(".panel").get_by_role("button", name=f"Atom {atom}", exact=True).first.click()
    assert title.inner_text() == f"Atom {atom}"
    top = ca.top_examples(space.sae, result.features.split("test")["centroids"], 6, atoms=[atom])
    tiles = page.locator(".panel .tile")
    expected = [f"{name}: {path}" for name, path in zip(top["class"], top.path, strict=True)]
    assert tiles.evaluate_all("tiles => tiles.map(tile => tile.title)") == expected
    assert tiles.first.locator("img").evaluate("image => image.naturalWidth") > 0
    heat = tiles.first.locator("canvas")
    assert heat.evaluate("map => [map.width, map.height]") == [4, 4] and heat.is_visible()
    page.get_by_label("Heat maps").uncheck()
    assert not heat.is_visible()

    page.locator(".panel").get_by_role("button", name="script").last.click()
    assert title.inner_text() == HOSTILE[1]
    page.get_by_role("button", name="Back").click()
    assert title.inner_text() == f"Atom {atom}"


def test_real_photographs(data_folder, tmp_path):
    for name in ("n01440764", "n03028079", "n03445777"):
        for split, n in (("train", 12), ("val", 6)):
            (tmp_path / "few" / split / name).mkdir(parents=True)
            for path in sorted((data_folder / "imagenette" / split / name).iterdir())[:n]:
                shutil.copy(path, tmp_path / "few" / split / name)
    given = {"model": "facebook/dinov2-with-registers-small", "data": tmp_path / "few"}
    page = ca.run_report("audit", tmp_path / "out", {**given, "steps": 100, "expansion": 0.25})
    metrics = json.loads(page.with_name("metrics.json").read_text())["metrics"]
    assert metrics["setting"]["component"] == "encoder.layer.11.mlp"
    assert min(metrics[space]["cbm_accuracy"] for space in ("activations", "centroids")) > 0.9

"""`audit`, and what it saves, on small planted folders and on real photographs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from playwright.sync_api import expect

import centroid_affinity as ca
from centroid_affinity.dictionaries.autoencoder import TopK

HOSTILE = ["<img src=x onerror=alert(1)>", "</script>$a_b$", "=1+1"]
CLASSES = ["<b>red", 'green & "co"', "blue's"]
TABLE = pd.DataFrame(np.eye(3), CLASSES, HOSTILE)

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
    return ca.audit(model, folder, TABLE, tokens="mean", steps=150, precision="float32")


def test_scores_agree_with_the_public_functions(result):
    for name, space in result.spaces.items():
        train, test = (result.features.split(split)[name] for split in ("train", "test"))
        assert not set(train.sample.tolist()) & set(test.sample.tolist())
        assert space.scores["cbm_accuracy"] > 0.8 and space.concepts.encoded.all()
        verdicts = ca.calibrate(space.sae, TABLE, test, per_concept=True, train=train)
        pd.testing.assert_frame_equal(space.concepts[verdicts.columns], verdicts)
        expected = ca.align(space.sae, space.cbm, test).to_dict()
        assert {key: space.trained[key] for key in expected} == pytest.approx(expected)
        table = ca.calibrate(space.sae, space.cbm, test, geometric=False, train=train)
        pd.testing.assert_frame_equal(space.calibration.loc[table.index], table)


def test_summary_quotes_the_results(result):
    text = " ".join(map(" ".join, result.summary()))
    for name, space in result.spaces.items():
        assert f"{space.scores['cbm_accuracy']:.1%} on {name}" in text
        assert f"{space.concepts.found.sum()} on {name}" in result.summary()[0][1]
    assert result.summary()[0][0].startswith("Of 3 concepts, 3 can be read from the model")


def test_too_few_rows_are_noted(result, model, folder):
    wide = ca.audit(model, folder, tokens="mean", expansion=4, steps=5)
    assert any("64 atoms and only" in note for note in wide.notes)
    assert not any("by heart" in note for note in result.notes)


@pytest.fixture(scope="module")
def marked():
    return ca.digit_network(marked=True), ca.digits(marked=True), ca.digit_concepts(marked=True)


def test_coin_flips_are_not_encoded_and_do_not_give_the_class(marked):
    flips = np.random.default_rng(0).integers(2, size=(len(marked[2]), 100))
    coins = pd.DataFrame(flips, marked[2].index)
    result = ca.audit(*marked[:2], coins, component="mlp", spaces="activations", expansion=0.5, k=4)
    space = result["activations"]
    assert not space.concepts.encoded.any() and not space.concepts.found.any()
    assert space.best_atoms.empty and space.compositions.empty and space.atoms.concept.isna().all()
    assert "none can be read" in result.summary()[0][0]
    assert space.scores["cbm_accuracy"] < 0.16
    assert space.calibration.verdict["r2_held_out"].startswith("on the bottleneck's outputs")


def test_two_clean_clusters_do_not_leak_through_random_columns():
    """As in a sentiment model's last layer, the features are little but the class."""
    for seed in range(4):
        draw, y = torch.Generator().manual_seed(seed), torch.arange(400) % 2
        x = y[:, None] * torch.ones(8) + 0.01 * torch.randn(400, 8, generator=draw)
        columns = pd.DataFrame(torch.randint(2, (400, 5), generator=draw).numpy())
        data, model = torch.utils.data.TensorDataset(x, y), torch.nn.Sequential(torch.nn.Identity())
        result = ca.audit(model, data, columns, component="0", spaces="activations", steps=20)
        assert result["activations"].scores["cbm_accuracy"] < 0.5 + 3 * 0.05  # 100 are held out


def test_random_columns_by_class_get_no_accuracy_on_the_page(marked):
    columns = pd.DataFrame(np.random.default_rng(0).integers(2, size=(10, 5)), [*"0123456789"])
    result = ca.audit(*marked[:2], columns, component="mlp", spaces="activations", steps=20)
    assert not result["activations"].concepts.encoded.any()
    assert "from the concepts" not in ca.pages.audit_page(result).markup.lower()


def test_groups_and_silent_atoms_are_said(model, folder, monkeypatch):
    paths = sorted(folder.glob("*/*.png"))
    manifest = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    manifest = manifest.assign(group=manifest.index // 2, path=manifest.path.astype(str))
    monkeypatch.setattr(TopK, "encode_batch", lambda sae, x: x.new_zeros(len(x), len(sae.atoms)))
    with pytest.warns(ca.CentroidAffinityWarning, match="metrics are left out"):
        result = ca.audit(model, manifest, spaces="activations", tokens="mean", k=2, steps=5)
    half = result.setting["held_out_images"] // 2
    assert f"come from {half} images" in ca.pages.audit_page(result).markup
    assert not result["activations"].concepts.found.any()


def test_concepts_need_no_classes(marked, tmp_path):
    images = {name: split.tensors[0] for name, split in marked[1].items()}
    result = ca.audit(
        marked[0], images, marked[2].iloc[:, :4], component="mlp", spaces="activations"
    )
    space = result["activations"]
    assert list(space.concepts.encoded) == [True, True, True, False] and space.cbm is None
    assert "no classes" in (result.save(tmp_path) / "audit.html").read_text("utf-8")
    grid = {"component": "mlp", "steps": 20}
    swept = ca.sweep(marked[0], images, marked[2].iloc[:, :4], grid=grid)
    assert list(swept.encoded) == [3] and "Sweep" in ca.pages.sweep_summary(swept).markup
    with pytest.raises(ca.InputError, match="need concepts"):
        ca.sweep(marked[0], images, grid=grid)


def test_sizes_follow_from_the_training_images_alone(marked):
    def chosen(test):
        data = {"train": torch.utils.data.Subset(marked[1]["train"], range(200)), "test": test}
        result = ca.audit(marked[0], data, component="mlp", spaces="activations", steps=20)
        assert "25 atoms" in (page := ca.pages.audit_summary(result).markup) and "chosen" in page
        return result["activations"].sae.atoms

    images, labels = marked[1]["test"].tensors
    others = torch.utils.data.TensorDataset(1 - images[:99], labels[:99])
    assert torch.equal(chosen(marked[1]["test"]), chosen(others))


def test_what_is_saved_opens_and_names_stay_text(result, tmp_path):
    result.save(tmp_path)
    rows = result.features["centroids"]
    assert torch.equal(
        ca.load(tmp_path / "centroids-sae").encode(rows), result["centroids"].sae.encode(rows)
    )
    assert ca.load(tmp_path / "centroids-cbm").names == HOSTILE
    names = pd.read_csv(tmp_path / "centroids-concepts.csv").concept
    assert list(names) == [*HOSTILE[:2], "'=1+1"]
    assert "<img src=x" not in (tmp_path / "audit.html").read_text("utf-8")


def test_saving_replaces_nothing_unless_told_to(result, tmp_path):
    (tmp_path / "audit.html").write_text("mine")
    with pytest.raises(ca.InputError, match="overwrite=True"):
        result.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    for _ in range(2):
        result.save(tmp_path, overwrite=True)
    assert (tmp_path / "audit.html").read_text("utf-8").startswith("<!doctype html>")


def test_without_a_table_the_classes_serve_and_the_page_says_so(model, folder):
    result = ca.audit(model, folder, spaces="embedding", steps=20)
    assert result["embedding"].cbm.names == sorted(CLASSES)
    assert "no concept table was given" in ca.pages.audit_summary(result).markup
    assert "data:image/webp" in ca.pages.audit_explorer(result).markup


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
        ({"k": 999, "expansion": 2}, "only 32 atoms"),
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


def test_heat_maps_and_hostile_names_in_a_browser(result, tmp_path, browser):
    page = browser((result.save(tmp_path) / "audit.html").as_uri())
    assert sorted(page.locator(".list tbody td:first-child").all_inner_texts()) == sorted(HOSTILE)
    page.get_by_role("button", name="Centroids").click()
    page.get_by_label("Search").fill("SCRIPT")
    page.locator(".list tbody tr").click()
    expect(page.locator(".panel h3")).to_have_text(HOSTILE[1])

    space = result["centroids"]
    atom = space.best_atoms[space.best_atoms.concept == HOSTILE[1]].atom.iloc[0]
    page.locator(".panel").get_by_role("link", name=f"Atom {atom}", exact=True).first.click()
    expect(page.locator(".panel h3")).to_have_text(f"Atom {atom}")
    top = ca.top_examples(space.sae, result.features.split("test")["centroids"], 6, atoms=[atom])
    tiles = page.locator(".panel .strip").first.locator(".tile")
    expected = [f"{name}: {path}" for name, path in zip(top["class"], top.path, strict=True)]
    assert tiles.evaluate_all("tiles => tiles.map(tile => tile.title)") == expected
    assert tiles.first.locator("img").evaluate("image => image.naturalWidth") > 0
    heat = tiles.first.locator("canvas")
    assert heat.evaluate("map => [map.width, map.height]") == [4, 4] and heat.is_visible()
    page.get_by_label("Heat maps").uncheck()
    assert not heat.is_visible()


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
    for space in ("activations", "centroids"):
        assert metrics[space]["encoded"] == 3 and metrics[space]["cbm_accuracy"] > 0.9


def test_a_vocabulary_gives_names_and_leaves_the_concepts(model, folder, tiny_clip):
    options = {"word_model": tiny_clip, "spaces": "activations", "tokens": "mean", "steps": 20}
    result = ca.audit(model, folder, TABLE, vocabulary=["red", "null"], **options)
    assert set(result["activations"].atoms.name.dropna()) <= {"red", "null"}
    assert list(result["activations"].concepts.index) == HOSTILE


def test_the_metrics_nulls_are_on_the_page_only_when_asked_for(result, model, folder):
    asked = ca.audit(model, folder, TABLE, spaces="activations", steps=20, metric_nulls=True)
    for audited, has_nulls in ((asked, True), (result, False)):
        assert ("calibration" in audited.to_dict()["activations"]) == has_nulls
        assert ("median of 19 draws" in ca.pages.audit_page(audited).markup) == has_nulls

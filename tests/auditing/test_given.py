"""`audit` with dictionaries that users bring, with stored rows, on texts, and its third verdict."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import centroid_affinity as ca

pytestmark = pytest.mark.filterwarnings("ignore:There are .* live atoms")
VERDICTS = ["encoded", "found", "observed", "rows"]


def prose(page):
    body = page.split("<body")[-1].split("How this was made")[0]
    return re.sub(r"<(style|script).*?</\1>|<[^>]*>", " ", body, flags=re.DOTALL)


@pytest.fixture(scope="module")
def marked():
    return ca.digit_network(marked=True), ca.digits(marked=True), ca.digit_concepts(marked=True)


@pytest.fixture(scope="module")
def features(marked):
    return ca.extract(*marked[:2], "mlp", spaces=["activations", "centroids", "logits"])


@pytest.fixture(scope="module")
def saes(features):
    rows = features.split("train")
    sizes = {"n_atoms": 48, "k": 4}
    return {
        "<good>": ca.fit_sae(rows["activations"], steps=400, **sizes),
        "a/blank": ca.fit_sae(rows["activations"], steps=0, **sizes),
        "centroid SAE": ca.fit_sae(rows["centroids"], steps=100, **sizes),
    }


@pytest.fixture(scope="module")
def several(marked, saes):
    return ca.audit(*marked, saes, precision="float32")


def test_each_dictionary_gets_its_own_rows_and_the_verdicts_of_calibrate(several, saes, marked):
    assert list(several.spaces) == list(saes)
    for name, space in several.spaces.items():
        assert space.sae is saes[name] and space.rows.source["space"] == space.sae.source["space"]
    good, blank = several["<good>"], several["a/blank"]
    train, test = good.rows.split("train"), good.rows.split("test")
    expected = ca.calibrate(good.sae, marked[2], test, per_concept=True, train=train)
    pd.testing.assert_frame_equal(good.concepts[VERDICTS], expected[VERDICTS])
    assert good.concepts.rows.equals(blank.concepts.rows) and not blank.concepts.found.any()
    line = several.differences.loc["a/blank", "<good>", "cone_correlation"]
    gap = blank.concepts.observed.mean() - good.concepts.observed.mean()
    assert line.difference == pytest.approx(gap) and line.low < gap < line.high < 0


def test_a_dictionary_does_not_differ_from_itself(features, marked, saes):
    twins = {"one": saes["<good>"], "other": saes["<good>"]}
    result = ca.audit(None, features, marked[2], twins)
    assert not result.differences.differs.any() and "show no difference" in repr(result)


def test_names_stay_text_and_files_stay_in_the_folder(several, tmp_path):
    page = (several.save(tmp_path / "out") / "audit.html").read_text("utf-8")
    assert "Found by &lt;good&gt;" in page and "<good>" not in page
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    saved = {path.name for path in (tmp_path / "out").iterdir()}
    assert {"a_blank-concepts.csv", "used.csv"} <= saved and not any("-sae" in n for n in saved)


def test_the_audit_leads_with_what_is_used(several, marked):
    alone = ca.reliance(*marked, "mlp")
    for space in several.spaces.values():
        assert space.concepts.used.equals(alone.used)
        assert list(space.concepts.effect) == pytest.approx(list(alone.effect), abs=1e-3)
    assert alone.used["painted dot"] and not alone.used["painted bar"]
    assert several.summary()[0][0].startswith("The decisions of the model depend on")
    assert "painted dot" in several.summary()[0][0]
    before, after = several.usage.erasure.worst_accuracy
    assert after > before and f"{before:.0%} to {after:.0%}" in repr(several)


def test_stored_features_give_the_same_verdicts(several, features, marked, saes):
    result = ca.audit(None, features.folder, marked[2], saes["<good>"])
    columns = [*VERDICTS, "used"]
    expected = several["<good>"].concepts[columns]
    pd.testing.assert_frame_equal(result["activations"].concepts[columns], expected, atol=1e-4)
    assert "painted dot" in prose(ca.pages.audit_page(result).markup)


def test_plain_arrays(tmp_path):
    draw = np.random.default_rng(0)
    present = draw.random((1200, 12)) < 0.15
    x = present @ draw.normal(size=(12, 24)) + 0.05 * draw.normal(size=(1200, 24))
    labels = np.c_[present[:, :2], draw.random(1200) < 0.5]
    result = ca.audit(None, x, labels, expansion=1, k=4, steps=300)
    table = result["activations"].concepts
    assert list(table.encoded) == [True, True, False] and table.used.isna().all()
    assert "image" not in prose((result.save(tmp_path) / "audit.html").read_text("utf-8"))


def test_atoms_can_be_browsed_with_no_concepts(marked, saes, tmp_path):
    images = {name: split.tensors[0] for name, split in marked[1].items()}
    result = ca.audit(marked[0], images, dictionary=saes["<good>"])
    assert result["activations"].concepts.empty and len(result["activations"].atoms) == 48
    assert "no verdicts" in (result.save(tmp_path) / "audit.html").read_text("utf-8")


def test_gradients_of_a_backbone_come_through_a_probe(marked):
    body = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 24), torch.nn.GELU())
    result = ca.audit(body, *marked[1:], component="1", spaces="gradients", k=2, steps=5)
    assert result.usage.by_probe and result["gradients"].rows.width == 24


def test_wrong_rows_stop_the_audit_before_extraction(marked, saes, tmp_path):
    sae = saes["<good>"]
    scaled = ca.as_dictionary(atoms=sae.atoms, encode=lambda x: sae.encode(40 * x))
    with pytest.raises(ca.InputError, match="Check the model"):
        ca.audit(*marked, scaled, component="mlp", cache=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [({}, "is empty"), ({"A": 0, "a": 0}, "must differ"), (["x/y", "x/y"], "same one twice")],
)
def test_bad_lists_of_dictionaries(marked, given, message):
    with pytest.raises(ca.InputError, match=message):
        ca.audit(*marked, given)


def test_marks_get_patches_and_their_own_default(tiny_vit, photos):
    names = sorted(str(path.relative_to(photos)) for path in photos.rglob("*.*"))
    marks = pd.DataFrame(
        {"image": names, "concept": "spot", "x": 5, "y": 2 + np.arange(len(names)) % 9}
    )
    result = ca.audit(tiny_vit, photos, marks, spaces="activations", tokens_per_sample=3, steps=5)
    assert result.targets.by_row and result["activations"].sae.kind == "vanilla"
    assert "from the concepts" not in ca.pages.audit_page(result).markup.lower()
    bare = ca.fit_sae(result["activations"].rows.tensor(), n_atoms=8, k=4, steps=200)
    assert ca.audit(tiny_vit, photos, marks, bare, used=False).targets.by_row
    with pytest.raises(ca.InputError, match="need the model"):
        ca.audit(None, result.features, marks)


def test_images_need_their_model(marked):
    with pytest.raises(ca.InputError, match="pass the model too"):
        ca.audit(None, marked[1], marked[2])


def taught(folder, texts, to):
    """The model in `folder`, after a few steps on `texts`, so that zeroing rows costs it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    ids, optimiser = (
        torch.tensor(tokenizer(texts).input_ids),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for _ in range(40):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    model.save_pretrained(to)
    tokenizer.save_pretrained(to)
    return str(to)


def test_a_released_sae_on_texts_from_the_report(tiny_gpt, tmp_path):
    draw = np.random.default_rng(0)
    table = pd.DataFrame({"label": draw.choice(["cat", "dog"], 200)})
    fillers = ["red", "not", "a", "the"]
    table["text"] = [" ".join([*draw.choice(fillers, 7), "<b>", pet]) for pet in table.label]
    table.assign(red=table.text.str.count("red") > 1).to_csv(
        texts := tmp_path / "t.csv", index=False
    )
    tiny_gpt = taught(tiny_gpt, table.text.tolist(), tmp_path / "gpt")
    rows = ca.extract(tiny_gpt, texts, "h.0", spaces="inputs", tokens="all")["inputs"]
    sae = ca.fit_sae(rows.split("train"), n_atoms=24, k=3, steps=200)
    ca.export_dictionary(sae, tmp_path / "theirs", "sae_lens")
    given = {"model": tiny_gpt, "data": texts, "concepts": texts}
    page = ca.run_report(
        "audit", tmp_path / "out", given | {"dictionary": f"mine={tmp_path}/theirs"}
    )
    metrics = json.loads(page.with_name("metrics.json").read_text())["metrics"]
    expected = ca.evaluate(sae, rows.split("held_out")).explained_variance
    assert metrics["mine"]["trained"]["explained_variance"] == pytest.approx(expected, abs=1e-3)
    recovered = ca.spliced_loss(tiny_gpt, texts, sae).recovered
    assert metrics["mine"]["trained"]["loss_recovered"] == pytest.approx(recovered, abs=1e-3)
    words = prose(page.read_text("utf-8"))
    assert "texts" in words and "image" not in words.lower()

    both = ca.extract(tiny_gpt, texts, "h.0", spaces=["activations", "inputs"], tokens="all")
    theirs = ca.load(tmp_path / "theirs")
    theirs.source = {"hook_name": "blocks.0.hook_resid_pre"}
    stored = ca.audit(None, both, texts, theirs)
    assert list(stored.spaces) == ["inputs"] and stored.setting["noun"] == "text"

"""Word lists, word vectors and model-labelled tables."""

import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
import transformers

import centroid_affinity as ca
from centroid_affinity.features import words as word_vectors
from centroid_affinity.features.words import read_words, similarities

WORDS = ["snow", "null", "a red ball", "nan", "grass"]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(WORDS),
        "\ufeff" + "\r\n\r\n".join(WORDS) + "\r\n",
        "\r".join(f"  {word} " for word in WORDS),
        "\n".join(f"{n + 1}. {word}" for n, word in enumerate(WORDS)),
        "\n".join(["```text", *(f"-\t{word}" for word in WORDS), "```"]),
    ],
)
def test_word_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "words.txt").write_bytes(text.encode())
    assert read_words(tmp_path / "words.txt") == WORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "is empty"),
        (b"snow, grass, ice", "several entries"),
        (b"class,snow\nwolf,1", "several entries"),
        (b"Here they are:\n1. snow\n2. ice", "but for the line 'Here they are:'"),
        (b"snow\t12\nice\t7", "several entries"),
        ("snow".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_word_list_names_the_cause(tmp_path, content, message):
    (tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(ca.InputError, match=message):
        read_words(tmp_path / "words.txt")


def test_words_that_are_no_list():
    with pytest.raises(ca.NotFoundError, match="no word list snow"):
        read_words("snow")
    with pytest.raises(ca.InputTypeError, match="keep_default_na"):
        read_words(["snow", float("nan")])


def own_cosines(name, words, files, **padding):
    """What the whole model computes, with its own processor."""
    model, processor = (
        kind.from_pretrained(name) for kind in (transformers.AutoModel, transformers.AutoProcessor)
    )
    texts, images = [f"a photo of {w}" for w in words], [PIL.Image.open(f) for f in files]
    with torch.no_grad():
        output = model(**processor(text=texts, images=images, return_tensors="pt", **padding))
    return F.normalize(output.image_embeds) @ F.normalize(output.text_embeds).T


def test_clip_cosines_are_the_models_own(tiny_clip, photos):
    features = ca.extract(tiny_clip, photos, spaces="embedding")
    files = [photos / path for path in features.samples.path]
    found = similarities(ca.embed_words(WORDS, tiny_clip), features["embedding"])
    assert torch.allclose(found, own_cosines(tiny_clip, WORDS, files, padding=True), atol=1e-5)


def test_siglip_cosines_are_the_models_own(data_folder):
    name, words = "google/siglip-base-patch16-224", ["a fish", "a church"]
    files = [
        min((data_folder / "imagenette/val" / c).iterdir()) for c in ("n01440764", "n03028079")
    ]
    rows = ca.extract(name, [PIL.Image.open(file) for file in files], spaces="embedding")
    found = similarities(ca.embed_words(words, name), rows["embedding"])
    assert torch.allclose(found, own_cosines(name, words, files, padding="max_length"), atol=1e-4)
    assert found.argmax(1).tolist() == [0, 1]


def test_only_new_or_damaged_words_are_embedded_again(tiny_clip, tmp_path, monkeypatch):
    expected, encode, sizes = ca.embed_words(WORDS, tiny_clip), word_vectors.encode_batch, []
    monkeypatch.setattr(
        word_vectors, "encode_batch", lambda *a: sizes.append(len(a[2])) or encode(*a)
    )
    ca.embed_words(WORDS[:3], tiny_clip, cache=tmp_path)
    (first,) = tmp_path.glob("*/*.safetensors")
    ca.embed_words(WORDS, tiny_clip, cache=tmp_path)
    first.write_bytes(first.read_bytes()[:-1])
    found = ca.embed_words(WORDS, tiny_clip, cache=tmp_path)
    ca.embed_words(WORDS, tiny_clip, cache=tmp_path, prompt="{}")
    assert sizes == [3, 2, 3, 5]
    assert all(torch.allclose(found[word], expected[word], atol=1e-6) for word in WORDS)


def test_words_and_models_that_cannot_be_used(tiny_clip, tmp_path):
    with pytest.raises(ca.InputError, match="reads 32 tokens"):
        ca.embed_words(["a" * 40], tiny_clip)
    with pytest.warns(ca.CentroidAffinityWarning, match="cannot read some characters of '雪'"):
        ca.embed_words(["雪"], tiny_clip)
    with pytest.raises(ca.InputError, match="prompt needs"):
        ca.embed_words(WORDS, tiny_clip, prompt="a photo")
    transformers.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(ca.InputError, match="it is a 'vit' model"):
        ca.embed_words(WORDS, tmp_path)


def test_scores_are_a_cached_table_by_image(tiny_clip, photos, tmp_path):
    table = ca.score_words(photos, WORDS, tiny_clip, cache=tmp_path)
    assert table.columns.tolist() == WORDS and "model-labelled" in table.attrs["origin"]
    cosines = own_cosines(tiny_clip, WORDS, [photos / path for path in table.index], padding=True)
    for word, column in zip(WORDS, cosines.T, strict=True):
        assert np.corrcoef(torch.tensor(table[word].to_numpy()).logit(), column)[0, 1] > 0.9999

    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")}
    again = ca.score_words(photos, WORDS[::-1], tiny_clip, cache=tmp_path)
    assert np.allclose(again[WORDS], table, atol=1e-5)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")} == written


def test_tensors_made_for_another_model_are_not_scored(tiny_clip):
    with pytest.raises(ca.InputError, match="only on pictures"):
        ca.score_words(torch.zeros(4, 3, 16, 16), WORDS, tiny_clip)


@pytest.mark.parametrize(
    "text", ["3\nTall Red\na.png 1 -1\nb.png -1  1\nc.png 1 1", "1 0 1\n0 1 1"]
)
def test_a_table_with_spaces_is_no_word_list(tmp_path, text):
    (tmp_path / "words.txt").write_text(text)
    with pytest.raises(ca.InputError, match="is a table"):
        read_words(tmp_path / "words.txt")

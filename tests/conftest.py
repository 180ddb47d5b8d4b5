import os
import re
from pathlib import Path

import matplotlib
import pytest
import torch
from threadpoolctl import threadpool_limits

matplotlib.use("Agg")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)

# `make quick` collects only tests/package: the lessons up to the audit, and files and names.
QUICK = [
    r"test_notebooks.py::test_notebook\[([0-6]\d\d|701)_",
    r"test_(public_api|stored|run_folder).py",
    r"test_structure.py::(?!test_the_readme)",
]


def pytest_itemcollected(item):
    if any(re.search(pattern, item.nodeid) for pattern in QUICK):
        item.add_marker("quick")


@pytest.fixture(scope="session")
def data_folder():
    """The folder of real data sets. Tests that need pretrained weights ask for it too."""
    folder = os.environ.get("CENTROID_AFFINITY_DATA")
    if not folder:
        pytest.skip("needs real data or pretrained weights: set CENTROID_AFFINITY_DATA")
    assert Path(folder).is_dir(), f"CENTROID_AFFINITY_DATA names {folder}, which is not a folder"
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The folder of a CLIP model with random weights, which reads one letter at a time."""
    import transformers

    letters = [letter + end for end in ("", "</w>") for letter in "abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {t: n for n, t in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    tower = {"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    config = transformers.CLIPConfig(
        text_config={**tower, **tokens, "hidden_size": 16, "max_position_embeddings": 32},
        vision_config={**tower, "hidden_size": 24, "image_size": 16, "patch_size": 8},
        projection_dim=12,
    )
    folder = tmp_path_factory.mktemp("tiny-clip", numbered=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    transformers.CLIPImageProcessor(size=16, crop_size=16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of small noisy pictures in three classes: red, green and blue."""
    import numpy as np
    import PIL.Image

    folder, draw = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for channel, colour in enumerate(["red", "green", "blue"]):
        (folder / colour).mkdir()
        for n in range(16):
            pixels = draw.integers(100, size=(20, 24, 3)) + 120 * np.eye(3)[channel]
            PIL.Image.fromarray(pixels.astype("uint8")).save(folder / colour / f"{n}.png")
    return folder


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """The folder of a vision transformer with random weights and four patches."""
    import timm

    from centroid_affinity.core.devices import seeded

    folder, sizes = tmp_path_factory.mktemp("vit"), {"patch_size": 80, "depth": 1, "embed_dim": 8}
    with seeded(0):
        vit = timm.create_model("test_vit", **sizes)
    timm.models._hub.save_for_hf(vit, folder, model_args=sizes, safe_serialization=True)
    return folder


@pytest.fixture(scope="session")
def tiny_gpt(tmp_path_factory):
    """The folder of a random GPT-2 with seven words."""
    import tokenizers
    import transformers

    from centroid_affinity.core.devices import seeded

    folder, known = tmp_path_factory.mktemp("gpt"), ["cat", "dog", "red", "not", "a", "the", "<b>"]
    vocabulary = {word: n for n, word in enumerate(known)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 4, "eos_token_id": 4}
    with seeded(0):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=7, **sizes))
    model.save_pretrained(folder)
    return str(folder)

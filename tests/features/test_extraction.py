"""`extract` on every kind of model and data, against plain hooks and autograd."""

import copy

import numpy as np
import PIL.Image
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.transforms.functional import to_tensor

import centroid_affinity as ca

pytestmark = pytest.mark.filterwarnings("error::centroid_affinity.CentroidAffinityWarning")


@pytest.fixture(autouse=True)
def _seed():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def by_hooks(model, x, first, last=None):
    """The input, output and centroid of the stretch from module `first` to module `last`."""
    seen = {}

    def enter(module, args):
        seen["z"] = args[0].detach().requires_grad_()
        return seen["z"].clone(), *args[1:]

    def leave(module, args, y):
        seen["y"], (seen["mu"],) = y.detach().clone(), torch.autograd.grad(y.sum(), seen["z"])

    with (
        model.get_submodule(first).register_forward_pre_hook(enter),
        model.get_submodule(last or first).register_forward_hook(leave),
    ):
        model.eval()(x)
    return {"inputs": seen["z"].detach(), "activations": seen["y"], "centroids": seen["mu"]}


def assert_rows(rows, expected, tolerance=1e-4):
    assert rows.shape == expected.shape
    assert (rows.tensor() - expected).norm() < tolerance * expected.norm()


def hugging_face(name, **settings):
    config = transformers.AutoConfig.for_model(name, **settings)
    return transformers.AutoModel.from_config(config).eval()


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = {**SMALL, "image_size": 32, "patch_size": 8, "intermediate_size": 24}
SPACES = ["inputs", "activations", "centroids", "embedding"]

# Each has its maker, its number of tokens before the patches, and its embedding.
TRANSFORMERS = {
    "dinov2": (lambda: hugging_face("dinov2", **VIT), 1, lambda m, x: m(x).pooler_output),
    "registers": (
        lambda: hugging_face("dinov2_with_registers", **VIT, num_register_tokens=4),
        5,
        lambda m, x: m(x).pooler_output,
    ),
    "vit": (lambda: hugging_face("vit", **VIT), 1, lambda m, x: m(x).last_hidden_state[:, 0]),
    "siglip": (
        lambda: hugging_face("siglip_vision_model", **VIT),
        0,
        lambda m, x: m(x).pooler_output,
    ),
    "timm": (
        lambda: timm.create_model("test_vit", img_size=32, patch_size=8, reg_tokens=2, depth=2),
        3,
        lambda m, x: m.forward_head(m.forward_features(x), pre_logits=True),
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_vision_transformers(name):
    make, special, embed = TRANSFORMERS[name]
    model, x = make(), torch.randn(5, 3, 32, 32)
    features = ca.extract(model, x, spaces=SPACES, batch_size=2)
    (component,) = features.components
    assert ".1." in component and "sharpness" not in features["centroids"].source
    assert_rows(features["embedding"], embed(model.eval(), x))

    truth = by_hooks(model, x, *component.split(":"))
    patches, mean = (ca.extract(model, x, spaces=SPACES, tokens=t) for t in ("patches", "mean"))
    thinned = ca.extract(model, x, spaces=SPACES, tokens="all", tokens_per_sample=3)
    for space, values in truth.items():
        assert values.shape[1] == special + 16
        assert_rows(features[space], values[:, 0] if special else values.mean(1))
        assert_rows(patches[space], values[:, special:].flatten(0, 1))
        assert_rows(mean[space], values[:, special:].mean(1))
        rows = thinned[space]
        assert_rows(rows, values[rows.sample, rows.position])
        assert len(rows) == 15 and torch.equal(rows.position, thinned["inputs"].position)


RESNETS = {
    "transformers": (
        lambda: hugging_face("resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        "encoder.stages.1",
    ),
    "timm": (lambda: timm.create_model("test_resnet", zero_init_last=False), "layer4"),
    "torchvision": (torchvision.models.resnet18, "layer4"),
}


@pytest.mark.parametrize("library", RESNETS)
def test_resnets_are_softened_for_centroids_only(library):
    make, stage = RESNETS[library]
    model, x = make().eval(), torch.randn(3, 3, 64, 64)
    truth = by_hooks(model, x, stage)
    exact = ca.extract(model, x, sharpness=None, tokens="patches")
    assert_rows(exact["centroids"], truth["centroids"].permute(0, 2, 3, 1).flatten(0, 2))
    assert exact.components == [stage] and "sharpness" not in exact["centroids"].source

    features = ca.extract(model, x, spaces=SPACES)
    source = features["centroids"].source
    soft, softer = (ca.soften(model, stage, sharpness=source["sharpness"] / n) for n in (1, 2))
    assert_rows(features["activations"], truth["activations"].mean((2, 3)))
    assert_rows(features["embedding"], truth["activations"].mean((2, 3)))
    assert_rows(features["centroids"], by_hooks(soft, x, stage)["centroids"].mean((2, 3)))
    assert source["drift"] == pytest.approx(ca.drift(model, soft, x, stage), rel=1e-3)
    assert source["drift"] <= 0.05 < ca.drift(model, softer, x, stage)


def own_module():
    block = nn.Sequential(nn.Linear(6, 32), nn.ReLU(inplace=True), nn.Linear(32, 6))
    return nn.Sequential(block, nn.ReLU(), nn.Linear(6, 5), nn.Tanh())


def test_each_site_is_softened_at_its_true_input():
    model, x, sites = own_module(), torch.randn(9, 6), ["0", "1:2", "2:3", None]
    features = ca.extract(model, x, sites, spaces=SPACES[:3], sharpness=16)
    for site in sites:
        soft = ca.soften(model, site, sharpness=16)
        assert_rows(features[site, "centroids"], ca.centroids(soft, x, site))
        assert_rows(features[site, "inputs"], ca.capture(model, x, site).inputs)
        assert_rows(features[site, "activations"], ca.capture(model, x, site).outputs)
        assert ("sharpness" in features[site, "centroids"].source) == (site != "2:3")


def test_too_soft_is_announced_and_a_dictionary_notices():
    model, x = own_module(), torch.randn(40, 6)
    with pytest.warns(ca.CentroidAffinityWarning, match="another function"):
        blurred = ca.extract(model, x, "0", sharpness=0.1)["centroids"]
    sae = ca.fit_sae(ca.extract(model, x, "0")["centroids"], steps=2)
    with pytest.warns(ca.CentroidAffinityWarning, match="another sharpness"):
        sae.encode(blurred)


def far_from_zero():
    """Features whose differences are a thousandth of their size."""
    model = nn.Linear(4, 4)
    model.bias.data[:] = 1000
    return model, torch.randn(40, 4)


def test_rounding_that_matters_is_announced():
    with pytest.warns(ca.CentroidAffinityWarning, match="activations are off by"):
        rows = ca.extract(*far_from_zero(), precision="bfloat16")["activations"]
    assert rows.source["precision"] == "bfloat16"


def test_auto_takes_bfloat16_only_where_the_differences_survive(monkeypatch):
    monkeypatch.setattr(
        "centroid_affinity.features.extraction.pick_precision", lambda *_: "bfloat16"
    )
    model, x = far_from_zero()
    rows = ca.extract(model, x, precision="auto")["activations"]
    assert rows.source["precision"] == "float32"
    torch.testing.assert_close(rows.tensor(), model(x))
    model.bias.data[:] = 0
    assert ca.extract(model, x, precision="auto")["activations"].source["precision"] == "bfloat16"


def test_a_float16_model_runs_in_its_own_type():
    model, x = nn.Linear(3, 4).half(), torch.eye(3)
    found = ca.extract(model, x, spaces="activations", precision="auto", device="cpu")
    torch.testing.assert_close(found["activations"].tensor().half(), model(x.half()))
    assert found["activations"].source["precision"] == "float16"
    with pytest.raises(ca.InputError, match=r"model\.float"):
        ca.extract(model, x, precision="bfloat16")


def test_a_wrong_precision_is_refused_before_the_model_is_opened(monkeypatch):
    monkeypatch.setattr("centroid_affinity.features.extraction.open_backbone", pytest.fail)
    with pytest.raises(ca.InputError, match="precision"):
        ca.extract("resnet18", torch.eye(3), precision="bf16")


def test_bfloat16_is_close():
    model, x = TRANSFORMERS["registers"][0](), torch.randn(4, 3, 32, 32)
    exact, rounded = (
        ca.extract(model, x, tokens="patches", precision=p) for p in ("float32", "bfloat16")
    )
    for space in exact.spaces:
        assert_rows(rounded[space], exact[space].tensor(), tolerance=0.03)
        assert not np.array_equal(rounded[space], exact[space])


@pytest.mark.parametrize(
    "name",
    [
        "facebook/dinov2-with-registers-small",
        "facebook/dinov2-small",
        "timm/resnet18.a1_in1k",
    ],
)
def test_pretrained_models_by_name(name, data_folder):
    files = sorted((data_folder / "CUB_200_2011/images").glob("00[12]*/*_0001_*.jpg"))
    images = [PIL.Image.open(file).convert("RGB") for file in files]
    features = ca.extract(name, images, sharpness=None, device="cpu")
    if name.startswith("timm"):
        model = timm.create_model(name.removeprefix("timm/"), pretrained=True)
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        x = torch.stack([prepare(image) for image in images])
    else:
        model = transformers.AutoModel.from_pretrained(name)
        prepare = transformers.AutoImageProcessor.from_pretrained(name)
        x = prepare(images, return_tensors="pt").pixel_values
    truth = by_hooks(model, x, *features.components[0].split(":"))
    for space in features.spaces:
        values = truth[space]
        assert_rows(features[space], values[:, 0] if values.ndim == 3 else values.mean((2, 3)))


# Text

TEXTS = ["a cone", "of", "atoms in a long row", "and a centroid", "b"]


def as_bytes(text):
    return list(text.encode())


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("gpt2", "h.1.mlp", None),
        ("llama", "layers.1.mlp", None),
        ("bert", "encoder.layer.1.intermediate", "encoder.layer.1.output.dense"),
    ],
)
def test_padding_is_never_a_row(name, first, last):
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    model = hugging_face(name, **SMALL, **ends, vocab_size=128, intermediate_size=24)
    alone = [by_hooks(model, torch.tensor([as_bytes(text)]), first, last) for text in TEXTS]
    rules = {"all": lambda v: v, "last": lambda v: v[-1:], None: lambda v: v.mean(0, True)}
    for tokens, choose in rules.items():
        features = ca.extract(model, TEXTS, tokens=tokens, transform=as_bytes, batch_size=3)
        for space in features.spaces:
            assert_rows(features[space], torch.cat([choose(one[space][0]) for one in alone]))


@pytest.fixture
def bert_folder(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]
    sizes = {"vocab_size": len(words), "intermediate_size": 24, "max_position_embeddings": 6}
    hugging_face("bert", **SMALL, **sizes).save_pretrained(tmp_path)
    with pytest.raises(ca.InputError, match="No tokenizer"):
        ca.extract(tmp_path, TEXTS)
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path)
    return tmp_path


def test_a_model_brings_its_tokenizer(bert_folder):
    with pytest.warns(ca.CentroidAffinityWarning, match="cut to .* 6 tokens: samples '2'"):
        features = ca.extract(bert_folder, (TEXTS, list("xyxyx")), spaces="embedding")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert_folder)
    batch = tokenizer(TEXTS, padding=True, truncation=True, max_length=6, return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(bert_folder)(**batch).last_hidden_state
    assert_rows(features["embedding"], hidden[:, 0])
    assert features.samples["class"].tolist() == list("xyxyx")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": ["a", ""]}, "Sample 1 has no tokens"),
        ({"data": ["a", torch.ones(3)]}, "Sample 1 is not a text"),
        ({"data": ["a", None]}, "each sample"),
        ({"data": ["a", "b", "é"]}, "ids end at 127"),
        ({"tokens": "flat"}, "padding"),
        ({"tokens": "cls"}, "no class token"),
        ({"component": "wte"}, "after the embedding"),
        ({"transform": None}, "how to tokenise"),
        ({"model": nn.Linear(2, 2), "data": ["a.jpg"], "transform": None}, "how to tokenise"),
    ],
)
def test_bad_text(arguments, message):
    model = hugging_face("gpt2", **SMALL, vocab_size=128, bos_token_id=0, eos_token_id=0)
    with pytest.raises(ca.CentroidAffinityError, match=message):
        ca.extract(**{"model": model, "data": TEXTS, "transform": as_bytes, **arguments})


# Folders and datasets


def pixels_of(data, **options):
    """Extraction through a model that does nothing, so that the rows are the pixels."""
    options = {"spaces": "activations", "transform": to_tensor, **options}
    return ca.extract(nn.Flatten(), data, **options)


def paint(folder, names):
    """Flat images, the n-th of which has the grey level 10 n."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", (4, 4), (10 * number,) * 3).save(folder / name, "PNG")
    return folder


def levels(rows):
    return (25.5 * rows.tensor().mean(1)).round().long().tolist()


def test_every_kind_of_image_gives_the_same_picture(tmp_path):
    grey = np.kron(np.array([[0, 80, 160], [240, 40, 200]], np.uint8), np.ones((8, 8), np.uint8))
    plain, turned = PIL.Image.fromarray(grey), PIL.Image.Exif()
    turned[0x0112] = 6
    plain.save(tmp_path / "grey.JPEG", quality=98)
    plain.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    plain.convert("RGBA").save(tmp_path / "opaque é $1.PNG")
    plain.convert("LA").save(tmp_path / "grey alpha.png")
    plain.convert("RGB").quantize(6).save(tmp_path / "palette.gif")
    plain.rotate(90, expand=True).save(tmp_path / "turned.jpg", exif=turned, quality=98)
    plain.rotate(90, expand=True).save(tmp_path / "turned.tiff", exif=turned)
    for name in ("deep.png", "deep.tif"):
        PIL.Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / name)
    PIL.Image.fromarray(np.dstack([0 * grey] * 3 + [255 - grey])).save(tmp_path / "clear.png")
    for stray in (".DS_Store", "._grey.JPEG", "Thumbs.db", "notes.txt", "__MACOSX/a.jpg"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_bytes(b"\0not a picture")

    rows = pixels_of(tmp_path)["activations"].tensor()
    assert len(rows) == 10
    assert (rows - to_tensor(plain.convert("RGB")).flatten()).abs().max() < 0.01


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b"<html>", lambda b: b[: len(b) // 2]])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_an_unreadable_image_is_named_before_the_model_runs(tmp_path, suffix, damage):
    bad = paint(tmp_path, [f"a/{n}.png" for n in range(5)]) / f"a/last.{suffix}"
    PIL.Image.effect_noise((64, 64), 50).save(bad)
    bad.write_bytes(damage(bad.read_bytes()))
    model = nn.Flatten()
    model.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ca.InputError, match=f"last.{suffix}"):
        ca.extract(model, tmp_path, transform=to_tensor)


def test_split_folders(tmp_path):
    names = ["train/cat/1.png", "train/dog/deep/2.png", "Validation/dog/3.png", "test/ant/4.png"]
    features = pixels_of(paint(tmp_path, names))
    assert features.classes == ["ant", "cat", "dog"]
    for split, grey, labels in [("train", [0, 1], [1, 2]), ("val", [2], [2]), ("test", [3], [0])]:
        rows = features.split(split)["activations"]
        assert levels(rows) == grey and rows.labels.tolist() == labels


def test_a_drawn_split_is_stratified_seeded_and_keeps_an_images_tokens_together(tmp_path):
    paint(tmp_path, [f"{name}/{n}.png" for name in ("cat", "dog") for n in range(8)])
    options = {"spaces": "activations", "tokens": "patches", "transform": to_tensor}
    held = [
        ca.extract(nn.Identity(), tmp_path, **options, seed=seed).split("test")["activations"]
        for seed in (0, 0, 1)
    ]
    assert held[0].labels.bincount().tolist() == [2 * 16, 2 * 16]
    assert levels(held[0]) == levels(held[1]) != levels(held[2])


def test_cubs_layout(tmp_path):
    root = tmp_path / "CUB_200_2011"
    paint(root / "images", ["002.Crow/b.jpg", "001.Gull/a.jpg", "001.Gull/unlisted.jpg"])
    (root / "images.txt").write_text("1 002.Crow/b.jpg\n2 001.Gull/a.jpg\n")
    (root / "classes.txt").write_text("1 001.Gull\n2 002.Crow\n")
    (root / "image_class_labels.txt").write_text("2 1\n1 2\n")
    (root / "train_test_split.txt").write_text("1 0\n2 1\n")
    for folder in (root, tmp_path):
        rows = pixels_of(folder).split("train")["activations"]
        assert levels(rows) == [1] and rows.classes[rows.labels.item()] == "001.Gull"


def test_every_form_of_dataset(tmp_path):
    images = torchvision.datasets.ImageFolder(paint(tmp_path, ["a/0.png", "b/1.png", "b/2.png"]))
    x, labels = torch.stack([to_tensor(image) for image, _ in images]), torch.tensor([0, 1, 1])
    forms = [
        (images, to_tensor),
        ([{"image": image, "label": label} for image, label in images], to_tensor),
        (torchvision.datasets.ImageFolder(tmp_path, to_tensor), None),
        (TensorDataset(x, labels), None),
        ((x.numpy(), labels.numpy()), None),
        ({"train": (x[:2], labels[:2]), "test": TensorDataset(x[2:], labels[2:])}, None),
    ]
    for data, transform in forms:
        rows = pixels_of(data, transform=transform)["activations"]
        assert levels(rows) == [0, 1, 2] and torch.equal(rows.labels, labels)


def test_rows_do_not_depend_on_the_batch_even_with_a_random_transform():
    options = {"tokens": "all", "tokens_per_sample": 2, "transform": lambda x: x + torch.rand(1)}
    model, x = own_module()[0], torch.randn(70, 5, 6)
    one, many = (ca.extract(model, x, **options, batch_size=size) for size in (1, 32))
    assert_rows(one["centroids"], many["centroids"].tensor())
    assert torch.equal(one["centroids"].position, many["centroids"].position)


# Reuse


def edit_image(call):
    PIL.Image.new("RGB", (4, 4), "red").save(call["data"] / "b/3.png")


def relabel(call):
    (call["data"] / "b").rename(call["data"] / "c")


def nudge_weight(call):
    call["model"][1][0].bias.data[0] += 1e-6


def add_hook(call):
    call["model"][0].register_forward_hook(lambda module, args, output: output + 0.5)


def swap_activation(call):
    call["model"][1][1] = nn.LeakyReLU(1e-5)


CHANGES = [
    *(edit_image, relabel, nudge_weight, add_hook, swap_activation),
    {"direction": [1, 1, 2]},
    {"sharpness": 4096},
    {"sharpness": None},
    {"precision": "bfloat16"},
    {"seed": 3},
    {"transform": lambda image: to_tensor(image).clamp(max=0.1)},  # the same on the first two
]


@pytest.fixture
def call(tmp_path):
    mlp = nn.Sequential(nn.Linear(48, 8), nn.ReLU(), nn.Linear(8, 3))
    data = paint(tmp_path / "data", [f"{name}/{n}.png" for name in "ab" for n in range(4)])
    model, out = nn.Sequential(nn.Flatten(), mlp), tmp_path / "out"
    return {"model": model, "data": data, "component": "1", "transform": to_tensor, "out": out}


def files_in(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("[!.]*")}


@pytest.mark.parametrize("change", CHANGES, ids=lambda c: getattr(c, "__name__", None) or min(c))
def test_after_any_change_a_store_is_replaced_only_on_request(call, change):
    ca.extract(**call)
    before = files_in(call["out"])
    call.update(change if isinstance(change, dict) else change(call) or {})
    with pytest.raises(ca.InputError, match="overwrite=True"):
        ca.extract(**call)
    assert files_in(call["out"]) == before
    again, fresh = ca.extract(**call, overwrite=True), ca.extract(**{**call, "out": None})
    assert files_in(call["out"]).keys() & before.keys() == {"features.json"}
    assert again.samples.equals(fresh.samples)
    assert all(np.array_equal(again[space], fresh[space]) for space in fresh.spaces)


def test_a_store_is_reused_when_nothing_that_matters_has_changed(call):
    first = ca.extract(**{**call, "component": ["0", "1"]})
    before = files_in(call["out"])
    moved = call["data"].rename(call["data"].with_name("moved"))
    same = {"model": copy.deepcopy(call["model"]), "data": moved, "batch_size": 3}
    again = ca.extract(**{**call, **same}, spaces="centroids")
    assert files_in(call["out"]) == before and again.spaces == ["centroids"]
    assert np.array_equal(again["centroids"], first["1", "centroids"])
    assert ca.load(call["out"])["1", "centroids"].source == again["centroids"].source


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"component": "1.3"}, "Unknown component '1.3'. Did you mean"),
        ({"model": "resnet5o"}, "Did you mean 'resnet50'"),
        ({"model": 7}, "model must be"),
        ({"spaces": "centriods"}, "Did you mean 'centroids'"),
        ({"spaces": []}, "empty"),
        ({"tokens": "patch"}, "Did you mean 'patches'"),
        ({"tokens_per_sample": 2}, "needs tokens="),
        ({"sharpness": "soft"}, "sharpness must be"),
        ({"sharpness": -1}, "sharpness must be"),
        ({"precision": "half"}, "Unknown precision"),
        ({"device": "gpu"}, "Unknown device"),
        ({"batch_size": 0}, "batch_size"),
        ({"direction": [1, 2]}, "does not broadcast"),
        ({"transform": None}, "Pass transform="),
        ({"transform": lambda image: image}, "must return a tensor"),
        ({"transform": lambda image: torch.ones(7)}, "input of shape"),
        (
            {"transform": lambda image: torch.ones(48) / (image.getpixel((0, 0))[0] < 50)},
            "infinity",
        ),
        ({"data": "no such folder"}, "no folder"),
        ({"data": []}, "empty"),
        ({"data": iter([1])}, "with a length"),
        ({"data": (torch.ones(3, 48), [0, 1]), "transform": None}, "3 inputs, but 2 labels"),
        ({"data": torch.tensor([[0.0], [torch.nan]]), "transform": None}, "NaN .* in sample 1"),
        ({"data": [torch.ones(3, 4, 4), torch.ones(48)], "transform": None}, "Sample 1 has shape"),
    ],
)
def test_bad_input_leaves_the_store_whole(call, arguments, message):
    rows = ca.extract(**call)["centroids"].tensor()
    with pytest.raises(ca.CentroidAffinityError, match=message):
        ca.extract(**{**call, **arguments})
    assert np.array_equal(ca.load(call["out"])["centroids"], rows)


def test_an_empty_folder(tmp_path):
    (tmp_path / ".DS_Store").touch()
    with pytest.raises(ca.InputError, match="no images"):
        pixels_of(tmp_path)

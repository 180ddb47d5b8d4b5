"""A sweep of small random models. Each family's right reading is written down from its source."""

import pytest
import timm
import torch
import transformers as hf
from torch import nn
from torchvision import models

import centroid_affinity as ca

pytestmark = pytest.mark.filterwarnings("error::centroid_affinity.CentroidAffinityWarning")
SPACES = ["activations", "centroids", "embedding"]


@pytest.fixture(autouse=True)
def _seed():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def by_hooks(run, model, component):
    """The output and centroid of a component in `run()`, from plain hooks. The last call counts."""
    first, last = (model.get_submodule(component.split(":")[n].split("@")[0]) for n in (0, -1))
    seen = {}

    def enter(module, args):
        seen["z"] = args[0].detach().requires_grad_()
        return seen["z"].clone(), *args[1:]

    def leave(module, args, y):
        seen["y"], (seen["mu"],) = y.detach().clone(), torch.autograd.grad(y.sum(), seen["z"])

    with first.register_forward_pre_hook(enter), last.register_forward_hook(leave):
        run()
    return {"activations": seen["y"], "centroids": seen["mu"]}


def assert_rows(rows, expected):
    assert rows.shape == expected.shape
    assert (rows.tensor() - expected).norm() < 1e-3 * expected.norm()


def first(values):
    return values[:, 0]


def after(n):
    return lambda values: values[:, n:].mean(1)


def channels_first(values):
    return values.mean((2, 3))


def channels_last(values):
    return values.mean((1, 2))


def check_images(model, size, component, pool, embedding):
    x = torch.randn(3, 3, *size)
    for norm in model.modules():  # so that a deep random network does not forget its input
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
        if (
            isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d | nn.LayerNorm)
            and norm.weight is not None
        ):
            nn.init.uniform_(norm.weight, 0.5, 1.5)  # some families start a block's last norm at 0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, *size))
    model.eval()
    features = ca.extract(model, x, spaces=SPACES, sharpness=None, batch_size=2)
    assert features.components == [component]
    for space, values in by_hooks(lambda: model(x), model, component).items():
        assert_rows(features[space], pool(values))
    with torch.no_grad():
        assert_rows(features["embedding"], embedding(model, x))
    return features


VIT = {"img_size": 32, "depth": 2, "embed_dim": 24, "num_heads": 2}
SWIN = {"img_size": (32, 64), "embed_dim": 8, "depths": (1, 1), "num_heads": (1, 2)}
TIMM = {
    "deit_tiny_distilled_patch16_224": (VIT, "blocks.1.mlp", first),
    "beit_base_patch16_224": (VIT, "blocks.1.mlp", after(1)),
    "eva02_tiny_patch14_224": (VIT | {"patch_size": 16}, "blocks.1.mlp", after(1)),
    "vit_small_patch16_dinov3": (VIT, "blocks.1.mlp", after(5)),
    "vit_wee_patch16_reg1_gap_256": (VIT, "blocks.1.mlp", after(1)),
    "cait_xxs24_224": (VIT, "blocks_token_only.1.mlp", first),
    "pit_ti_distilled_224": (
        {"img_size": 64, "depth": [1] * 3},
        "transformers.2.blocks.0.mlp",
        first,
    ),
    "coat_lite_tiny": ({"img_size": 64, "serial_depths": [1] * 4}, "serial_blocks4.0.mlp", first),
    "levit_128s": ({"img_size": 64, "depth": (1, 1, 1)}, "stages.2.blocks.0.mlp", after(0)),
    "resmlp_12_224": ({"img_size": 64}, "blocks.11", after(0)),
    "swin_tiny_patch4_window7_224": (SWIN | {"window_size": 2}, "layers.1.blocks.0.mlp", after(0)),
    "mambaout_femto": ({"depths": (1,) * 4, "dims": (8, 8, 8, 12)}, "stages.3", channels_last),
    "test_convnext": ({}, "stages.3.blocks.1.mlp", channels_last),
    "test_efficientnet": ({}, "blocks.4", channels_first),
    "ecaresnet26t": ({}, "layer4", channels_first),
    "regnetx_002": ({"zero_init_last": False}, "s4", channels_first),
    "mobilevit_xxs": ({}, "stages.4", channels_first),
    "densenet121": ({"block_config": (1, 1, 1, 2)}, "features.denseblock4", channels_first),
    "dla46_c": ({}, "level5", channels_first),
}


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    settings, component, pool = TIMM[name]
    size = settings.get("img_size", 64)
    check_images(
        timm.create_model(name, num_classes=7, **settings),
        size if isinstance(size, tuple) else (size, size),
        component,
        pool,
        lambda model, x: model.forward_head(model.forward_features(x), pre_logits=True),
    )


def input_of(name):
    def embedding(model, x):
        seen = []
        with model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.extend(args)):
            model(x)
        return seen[0] if seen[0].ndim == 2 else channels_first(seen[0])

    return embedding


def small_vgg():
    model = models.VGG(models.vgg.make_layers([8, "M", 8, 8, "M", 16, 16, "M"]), init_weights=False)
    model.classifier = nn.Sequential(nn.Linear(16 * 49, 12), nn.ReLU(), nn.Linear(12, 7))
    return model


TORCHVISION = {
    "vgg": (small_vgg, "features.8:features.11", "classifier.2"),
    "alexnet": (models.alexnet, "features.6:features.11", "classifier.6"),
    "densenet": (lambda: models.DenseNet(8, (1, 1, 2), 8), "features.denseblock3", "classifier"),
    "regnet": (models.regnet_x_400mf, "trunk_output.block4", "fc"),
    "inception": (lambda: models.Inception3(7, False, init_weights=False), "Mixed_7c", "fc"),
    "shufflenet": (models.shufflenet_v2_x0_5, "conv5", "fc"),
    "mnasnet": (models.mnasnet0_5, "layers.14:layers.16", "classifier.1"),
    "squeezenet": (models.squeezenet1_1, "features.12", "classifier"),
}


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    make, component, head = TORCHVISION[name]
    features = check_images(make(), (80, 96), component, channels_first, input_of(head))
    centroids = features["centroids"].tensor()
    assert centroids.std(0).norm() > 1e-3 * centroids.mean(0).norm()


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 24}
EYES = SMALL | {"image_size": 32, "patch_size": 8}


def built(name, auto="AutoModel", **settings):
    return getattr(hf, auto).from_config(hf.AutoConfig.for_model(name, **settings)).eval()


def pooled(model, x):
    return model(x).pooler_output.flatten(1)


def last_named(model, ending):
    return [name for name, _ in model.named_modules() if name.endswith(ending)][-1]


def last_mlp(model):
    """transformers has spelled a vision model's MLP block in both of these ways."""
    if any(name.endswith(".mlp") for name, _ in model.named_modules()):
        return last_named(model, ".mlp")
    return f"{last_named(model, '.intermediate')}:{last_named(model, '.output.dense')}"


VISION = {
    "beit": (lambda: built("beit", **EYES), after(1), pooled),
    "dinov3": (lambda: built("dinov3_vit", **EYES, num_register_tokens=2), first, pooled),
    "ijepa": (lambda: built("ijepa", **EYES), after(0), lambda m, x: m(x)[0].mean(1)),
    "deit with a teacher": (
        lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**EYES)),
        first,
        lambda m, x: m.deit(x)[0][:, :2].mean(1),
    ),
    "swin": (
        lambda: built("swin", embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2),
        after(0),
        pooled,
    ),
}


@pytest.mark.parametrize("name", VISION)
def test_transformers_for_images(name):
    make, pool, embedding = VISION[name]
    check_images(model := make(), (32, 32), last_mlp(model), pool, embedding)


def test_a_masked_autoencoder_gives_every_patch_in_order():
    model, x = built("vit_mae", **EYES), torch.randn(3, 3, 32, 32)
    rows = ca.extract(model, x, "", spaces="activations", tokens="patches")["activations"]
    assert model(x)[0].shape[1] == 5  # the user's model still masks
    model.config.mask_ratio = 0.0
    assert_rows(rows, model(x, noise=torch.arange(16.0).expand(3, -1))[0][:, 1:].flatten(0, 1))


def test_a_two_tower_object_gives_its_vision_tower():
    model = built("clip", text_config=SMALL, vision_config=EYES)
    x, name = torch.randn(3, 3, 32, 32), "vision_model.encoder.layers.1.mlp"
    truth = by_hooks(lambda: model.vision_model(x), model, name)
    for component in (None, name):
        features = ca.extract(model, x, component, spaces=SPACES)
        assert_rows(features["centroids"], truth["centroids"][:, 0])
        assert_rows(features["embedding"], pooled(model.vision_model, x))
    with pytest.raises(ca.InputError, match="Pass its text_model as model"):
        ca.extract(model, ["a text"])


TEXTS = ["a cone", "of", "atoms in a long row", "and a centroid"]
WORDS = SMALL | {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2}
T5 = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 2, "num_heads": 2, "vocab_size": 128}
BART = {"d_model": 16, "vocab_size": 128}
BART |= {
    f"{half}_{size}": n
    for half in ("encoder", "decoder")
    for size, n in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 24)]
}
ALBERT = "encoder.albert_layer_groups.0.albert_layers.0.ffn"
BERT = "encoder.layer.1.intermediate:encoder.layer.1.output.dense"


def mean(values):
    return values.mean(0)


# Each has its maker, the part that reads a text, its component, and how that pools its tokens.
LANGUAGE = {
    "distilbert": (lambda: built("distilbert", **WORDS), "", "transformer.layer.1.ffn", mean),
    "albert": (lambda: built("albert", **WORDS), "", f"{ALBERT}@1:{ALBERT}_output@1", mean),
    "fnet, which has no mask": (lambda: built("fnet", **WORDS), "", BERT, mean),
    "t5": (lambda: built("t5", **T5), "encoder", "encoder.block.1.layer.1.DenseReluDense", mean),
    "bart": (
        lambda: built("bart", "AutoModelForSeq2SeqLM", **BART),
        "model.encoder",
        "model.encoder.layers.1.fc1:model.encoder.layers.1.fc2",
        mean,
    ),
    "xlnet, with tokens first": (
        lambda: built("xlnet", d_model=16, n_layer=2, n_head=2, d_inner=24, vocab_size=128),
        "",
        "layer.1.ff.layer_1:layer.1.ff.layer_2",
        mean,
    ),
    "gpt2 with a head": (
        lambda: built("gpt2", "AutoModelForCausalLM", **WORDS),
        "transformer",
        "transformer.h.1.mlp",
        mean,
    ),
    "gpt2 as a classifier": (
        lambda: built("gpt2", "AutoModelForSequenceClassification", **WORDS),
        "transformer",
        "transformer.h.1.mlp",
        lambda values: values[-1],
    ),
    "roberta as a classifier": (
        lambda: built("roberta", "AutoModelForSequenceClassification", **WORDS),
        "roberta",
        "roberta.encoder.layer.1.intermediate:roberta.encoder.layer.1.output.dense",
        lambda values: values[0],
    ),
}


def as_bytes(text):
    return list(text.encode())


@pytest.mark.parametrize("name", LANGUAGE)
def test_transformers_for_texts(name):
    make, part, component, pool = LANGUAGE[name]
    features = ca.extract(model := make(), TEXTS, spaces=SPACES, transform=as_bytes, sharpness=None)
    assert features.components == [component]
    for sample, text in enumerate(TEXTS):

        def run(text=text):
            return model.get_submodule(part)(torch.tensor([as_bytes(text)]))[0]

        for space, values in (by_hooks(run, model, component) | {"embedding": run()}).items():
            assert_rows(features[space][[sample]], pool(values.flatten(0, 1))[None])


def test_a_block_that_folds_its_tokens_into_the_batch_is_refused_by_name():
    model = built("opt", **WORDS)
    assert ca.extract(model, TEXTS, transform=as_bytes).components == ["decoder.layers.1"]
    with pytest.raises(ca.InputError, match=r"no axis counts the samples.*component"):
        ca.extract(model, TEXTS, "decoder.layers.1.fc1", transform=as_bytes)

"""Models that no library knows: wrappers, unusual axes, unusual tokens, and noise."""

import pytest
import torch
import transformers
from torch import nn
from torchvision.models import ResNet, SwinTransformer
from torchvision.models.resnet import BasicBlock

import centroid_affinity as ca

pytestmark = pytest.mark.filterwarnings("error::centroid_affinity.CentroidAffinityWarning")


@pytest.fixture(autouse=True)
def _seed():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def assert_rows(rows, expected):
    torch.testing.assert_close(rows.tensor(), expected, rtol=1e-3, atol=1e-5)


class Wrapped(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)


def swin(width):
    return SwinTransformer([4, 4], width, [1, 1], [1, 2], [2, 2], num_classes=3).eval()


@pytest.mark.parametrize(("width", "size"), [(10, (32, 32)), (10, (32, 48)), (2, (32, 32))])
@pytest.mark.parametrize("prefix", ["", "net."])
def test_channels_last_even_where_every_axis_is_as_long(width, size, prefix):
    bare, x = swin(width), torch.randn(4, 3, *size)
    model = Wrapped(bare) if prefix else bare
    features = ca.extract(model, x, f"{prefix}features.3", spaces=["activations", "embedding"])
    assert_rows(features["activations"], bare.features(x).mean((1, 2)))
    assert_rows(features["embedding"], bare.norm(bare.features(x)).mean((1, 2)))
    assert ca.extract(model, x).components == [f"{prefix}features.3.0.mlp"]


@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [(nn.DataParallel, "module."), (lambda m: torch.compile(m, backend="eager"), "_orig_mod.")],
)
def test_a_wrapper_changes_nothing(wrap, prefix):
    model, x = ResNet(BasicBlock, [1, 1, 1, 1]).eval(), torch.randn(3, 3, 32, 32)
    options = {"spaces": ["centroids", "embedding"], "sharpness": None, "device": "cpu"}
    bare = ca.extract(model, x, **options)
    for component in (None, "layer4", f"{prefix}layer4"):
        features = ca.extract(wrap(model), x, component, **options)
        for space in bare.spaces:
            assert features[space].source == bare[space].source
            assert torch.equal(features[space].tensor(), bare[space].tensor())


class Sequence(nn.Module):
    """Four patches with tokens first, and a learned token with an unusual name at either end."""

    def __init__(self, place):
        super().__init__()
        self.cut, self.place = nn.Conv2d(3, 8, 8, 8), place
        self.summary = nn.Parameter(torch.randn(8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu")
        self.head = nn.Linear(8, 3)

    def tokens(self, x):
        parts = [self.summary.expand(1, len(x), 8), self.cut(x).flatten(2).permute(2, 0, 1)]
        return torch.cat(parts[:: 1 if self.place == 0 else -1])

    def forward(self, x):
        return self.head(self.block(self.tokens(x))[self.place])


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("batch_size", [1, 5])  # five is also the number of tokens
def test_tokens_first(place, batch_size):
    model, x = Sequence(place).eval(), torch.randn(5, 3, 16, 16)
    z = model.tokens(x).detach().requires_grad_()
    y = model.block(z)
    patches = slice(1, None) if place == 0 else slice(-1)
    for space, truth in {"activations": y, "centroids": torch.autograd.grad(y.sum(), z)[0]}.items():
        options = {"spaces": space, "batch_size": batch_size, "direction": None}
        if space == "centroids":  # after a LayerNorm, the plain centroid vanishes
            options["direction"] = torch.arange(8.0)
            (truth,) = torch.autograd.grad((model.block(z) * options["direction"]).sum(), z)
        assert_rows(ca.extract(model, x, "block", **options)[space], truth[place])
        rows = ca.extract(model, x, "block", tokens="patches", **options)[space]
        assert_rows(rows, truth[patches].transpose(0, 1).flatten(0, 1))
    assert_rows(ca.extract(model, x, spaces="embedding")["embedding"], y[place])


def test_a_convolution_over_time_has_its_channels_first():
    model, x = nn.Sequential(nn.Conv1d(6, 6, 1), nn.Tanh()), torch.randn(4, 6, 6)
    features = ca.extract(model, x, spaces=["inputs", "activations"])
    assert_rows(features["inputs"], x.mean(2))
    assert_rows(features["activations"], model(x).mean(2))


def test_the_centroid_of_a_whole_image_model_is_not_averaged_into_three_numbers():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 2))
    x = torch.randn(3, 3, 4, 4, requires_grad=True)
    (truth,) = torch.autograd.grad(model(x).sum(), x)
    assert_rows(ca.extract(model, x.detach())["centroids"], truth.flatten(1))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class MapAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Conv2d(4, 12, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).flatten(2).chunk(3, 1)
        return torch.bmm(v, (q.mT @ k).softmax(1)).view_as(x) + x


class ChannelGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, x):
        return self.conv(x.mean((2, 3))[:, None]).sigmoid().view(len(x), -1, 1, 1).expand_as(x) * x


MAP_LAYERS = {
    "attention": MapAttention,
    "a gate": ChannelGate,
    "a norm over the map": lambda: nn.LayerNorm([4, 4, 4]),
    "vmap": lambda: Function(torch.vmap(lambda x: x.transpose(1, 2).tanh())),
    "a spectrum": lambda: Function(lambda x: torch.fft.fft2(x).abs()),
}


@pytest.mark.parametrize("layer", MAP_LAYERS)
def test_channels_stay_first_through_unusual_layers(layer):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), MAP_LAYERS[layer]()), torch.randn(3, 3, 4, 4)
    rows = ca.extract(model, x, "1", spaces="activations")["activations"]
    assert_rows(rows, model(x).mean((2, 3)))


def test_channels_that_no_layer_shows_are_refused_by_name():
    outer = Function(lambda x: torch.einsum("bchw,bdhw->bhcd", x, x)[:, :, 1:, 1:] + 0)
    mixed = Function(lambda x: x.flatten(1).flip(1).reshape(len(x), 2, 5, 5))
    model, x = nn.Sequential(nn.Conv2d(3, 6, 1), outer, mixed), torch.randn(3, 3, 2, 2)
    with pytest.raises(ca.InputError, match="tokens='flat'"):
        ca.extract(model, x, "2", spaces="activations")
    rows = ca.extract(model, x, "2", spaces="activations", tokens="flat")["activations"]
    assert_rows(rows, model(x).flatten(1))


@pytest.mark.parametrize("noise", [torch.randn_like, lambda x: torch.randn(1)])
def test_noise_is_refused_only_where_it_reaches_the_rows(noise):
    model, x = nn.Sequential(nn.Linear(4, 4), Function(lambda x: x + noise(x))), torch.randn(5, 4)
    with pytest.raises(ca.InputError, match=r"Equal inputs.*component"):
        ca.extract(model, x)
    assert_rows(ca.extract(model, x, "0")["activations"], model[0](x))


def test_samples_that_affect_each_other_are_read_alone():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, track_running_stats=False))
    x = torch.randn(5, 3, 2, 3)
    rows = ca.extract(model, x, spaces="activations", tokens="flat")["activations"]
    assert_rows(rows, torch.cat([model(one[None]) for one in x]).flatten(1))


TEXTS = ["a cone", "of", "atoms in a long row"]


@pytest.fixture
def parked():
    """A causal model whose first position is thirty times as long as the others."""
    config = transformers.GPT2Config(vocab_size=128, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2Model(config).eval()
    model.wpe.weight.data[0] *= 45
    return model


@pytest.mark.parametrize("tokens", [None, "all", "patches", "last"])
@pytest.mark.parametrize("keep", [False, True])
def test_an_outsized_first_token_is_left_out_of_every_space(parked, tokens, keep):
    options = {"tokens": tokens, "keep_first_token": keep, "transform": lambda t: list(t.encode())}
    features = ca.extract(parked, TEXTS, "h.0.mlp", spaces=["inputs", "activations"], **options)
    pick = {None: lambda v: v.mean(0, True), "last": lambda v: v[-1:]}.get(tokens, lambda v: v)
    seen = [ca.capture(parked, torch.tensor([list(text.encode())]), "h.0.mlp") for text in TEXTS]
    assert_rows(features["inputs"], torch.cat([pick(s.inputs[0, 1 - keep :]) for s in seen]))
    assert_rows(features["activations"], torch.cat([pick(s.outputs[0, 1 - keep :]) for s in seen]))


def test_a_text_of_only_that_token_has_no_mean(parked):
    options = {"transform": lambda text: list(text.encode()), "spaces": "activations"}
    with pytest.raises(ca.InputError, match=r"Samples '3' have one token.*keep_first_token"):
        ca.extract(parked, [*TEXTS, "a"], **options)
    rows = ca.extract(parked, ["a", "b", *TEXTS], tokens="all", **options)["activations"]
    assert rows.sample.unique().tolist() == [2, 3, 4]


def test_gpt2s_own_first_token(data_folder):
    texts = ["The cone holds every atom of the dictionary.", "A centroid is a sum of rows."]
    rows = ca.extract("openai-community/gpt2", texts, "h.6", spaces="activations", tokens="all")
    norms = rows["activations"].tensor().norm(dim=1)
    assert rows["activations"].position.min() == 1 and norms.max() < 3 * norms.median()


@pytest.mark.parametrize("kind", ["tokens first", "channels last"])
def test_splicing_writes_where_extraction_read(kind):
    model, name = (
        (Sequence(0), "block") if kind == "tokens first" else (Wrapped(swin(2)), "net.features.3")
    )
    x = torch.randn(160, 3, *[16 if kind == "tokens first" else 32] * 2)
    head = model.head if kind == "tokens first" else model.net.head
    head.bias.data -= model.eval()(x).mean(0).detach()  # so that it gives every answer
    labels = model(x).argmax(1)
    data = {"train": (x[:40], torch.arange(40) % 3), "test": (x[40:], labels[40:])}
    rows = ca.extract(model, data, name, spaces="activations", tokens="all")["activations"]
    sae = ca.fit_sae(rows, n_atoms=4, k=1, steps=5)

    def rebuilt(module, args, y):
        return sae(y.reshape(-1, y.shape[-1])).view_as(y)

    with torch.no_grad(), model.get_submodule(name).register_forward_hook(rebuilt):
        truth = (model(x[40:]).argmax(1) == labels[40:]).double().mean()
    result = ca.spliced_accuracy(nn.DataParallel(model), data, sae, device="cpu")
    assert result.original == 1 and result.spliced == truth < 1

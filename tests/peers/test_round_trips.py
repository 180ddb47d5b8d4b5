"""Codes and reconstructions against the real libraries."""

import json
import os
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import centroid_affinity as ca
from centroid_affinity.core.devices import seeded
from centroid_affinity.dictionaries.families import FAMILIES

os.environ.setdefault("SPARSIFY_DISABLE_TRITON", "1")
WIDTH, ATOMS = 12, 48
X = 0.5 + 2 * torch.randn(200, WIDTH, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def lens():
    return pytest.importorskip("sae_lens")


@pytest.fixture
def sparsify():
    return pytest.importorskip("sparsify")


@pytest.fixture
def overcomplete():
    return pytest.importorskip("overcomplete.sae")


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0):
        yield


@torch.no_grad()
def scrambled(sae):
    """A new autoencoder's biases are zero, and would hide a mistake in their use."""
    for name, value in sae.state_dict().items():
        if not value.is_floating_point():
            continue
        value.copy_(0.3 * torch.randn(value.shape))
        if "threshold" in name:
            value.abs_().add_(0.2)
    return sae


def assert_same(dictionary, codes, rebuilt, x=X):
    assert (codes > 0).any() and (codes == 0).any()
    close = {"rtol": 1e-4, "atol": 2e-5 * float(x.abs().max())}
    torch.testing.assert_close(dictionary.encode(x), codes.detach(), **close)
    torch.testing.assert_close(dictionary(x), rebuilt.detach(), **close)


def untied(ours, x):
    """The rows in which rounding cannot decide which atom is the last to be chosen."""
    if ours.kind not in ("topk", "archetypal"):
        return x
    last, next_ = ours.pre_acts(ours.standardise(x)).topk(ours.k + 1).values[:, -2:].T
    clear = last - next_ > 1e-6
    assert (~clear).sum() <= 2
    return x[clear]


def lens_results(sae, x=X):
    return sae.encode(x).to_dense(), sae(x)


def sparsify_results(sae, x=X):
    found = sae(x)
    codes = torch.zeros(len(x), sae.num_latents).scatter(1, found.latent_indices, found.latent_acts)
    return codes, found.sae_out


def new_lens(lens, name, **options):
    config = getattr(lens, f"{name}SAEConfig")(d_in=WIDTH, d_sae=ATOMS, **options)
    return scrambled(getattr(lens, f"{name}SAE")(config))


LENS = [
    ("Standard", {}),
    ("JumpReLU", {}),
    ("Gated", {}),
    ("TopK", {"k": 5}),
    ("TopK", {"k": 5, "rescale_acts_by_decoder_norm": True}),
    ("MatchingPursuit", {}),
    ("MatchingPursuit", {"residual_threshold": 2.0, "stop_on_duplicate_support": False}),
    ("MatchingPursuit", {"residual_threshold": 0, "max_iterations": 4}),
]


@pytest.mark.parametrize("normalize", ["none", "layer_norm", "constant_norm_rescale"])
@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize(("name", "options"), LENS)
def test_sae_lens_there_and_back(lens, tmp_path, name, options, centre, normalize):
    sae = new_lens(
        lens, name, apply_b_dec_to_input=centre, normalize_activations=normalize, **options
    )
    sae.save_model(tmp_path / "theirs")
    loaded, expected = ca.load(tmp_path / "theirs"), lens_results(sae)
    for dictionary in (loaded, ca.as_dictionary(sae), ca.load(loaded.save(tmp_path / "ours"))):
        assert_same(dictionary, *expected)
    back = lens.SAE.load_from_disk(ca.export_dictionary(loaded, tmp_path / "back"))
    assert_same(loaded, *lens_results(back))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("Standard", "Gated", "JumpReLU", "MatchingPursuit")),
        ("TopK", {"k": 5}),
        ("BatchTopK", {"k": 5}),
        ("BatchTopK", {"k": 5, "rescale_acts_by_decoder_norm": False}),
        ("MatryoshkaBatchTopK", {"k": 5, "matryoshka_widths": [8, ATOMS]}),
    ],
)
@pytest.mark.filterwarnings("ignore:decoder_init_norm")
def test_a_training_sae_is_read_as_its_inference_model(lens, tmp_path, name, options):
    sae = new_lens(lens, f"{name}Training", **options)
    sae.save_model(tmp_path / "training")
    read = [ca.as_dictionary(sae), ca.load(tmp_path / "training")]
    sae.save_inference_model(tmp_path / "inference")
    expected = lens_results(lens.SAE.load_from_disk(tmp_path / "inference"))
    for dictionary in [*read, ca.load(tmp_path / "inference")]:
        assert_same(dictionary, *expected)


def test_an_old_topk_file_that_calls_itself_standard(lens, tmp_path):
    new_lens(lens, "TopK", k=5).save_model(tmp_path)
    old = {"architecture": "standard", "d_in": WIDTH, "d_sae": ATOMS, "dtype": "float32", "lr": 0.1}
    old |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}, "hook_point": "mlp"}
    (tmp_path / "cfg.json").write_text(json.dumps({**old, "sae_lens_version": "3.20.0"}))
    sae = lens.SAE.load_from_disk(tmp_path)
    for dictionary in (ca.load(tmp_path), ca.as_dictionary(sae)):
        assert_same(dictionary, *lens_results(sae))
        assert dictionary.source == {"hook_name": "mlp", "prepend_bos": True}


def test_what_sae_lens_has_and_we_lack_is_refused_by_name(lens):
    class Doubling(lens.StandardSAE):
        def encode(self, x):
            return 2 * super().encode(x)

    transcoder = lens.Transcoder(
        lens.TranscoderConfig(WIDTH, ATOMS, d_out=4, apply_b_dec_to_input=False)
    )
    refused = {
        "abstopk": new_lens(lens, "AbsTopK", k=5),
        "transcoder": transcoder,
        "expected_average_only_in": new_lens(
            lens, "Standard", normalize_activations="expected_average_only_in"
        ),
        "Doubling has its own encode": Doubling(lens.StandardSAEConfig(d_in=WIDTH, d_sae=ATOMS)),
    }
    for name, sae in refused.items():
        with pytest.raises(ca.InputError, match=name):
            ca.as_dictionary(sae)


@pytest.mark.parametrize("size", [{"num_latents": ATOMS}, {"expansion_factor": 2}])
@pytest.mark.parametrize("transcode", [False, True])
@pytest.mark.parametrize("skip_connection", [False, True])
@pytest.mark.parametrize("activation", ["topk", "groupmax"])
def test_sparsify_there_and_back(sparsify, tmp_path, activation, skip_connection, transcode, size):
    options = {"activation": activation, "skip_connection": skip_connection, "transcode": transcode}
    sae = scrambled(sparsify.SparseCoder(WIDTH, sparsify.SparseCoderConfig(k=4, **options, **size)))
    sae.save_to_disk(tmp_path / "theirs")
    loaded, expected = ca.load(tmp_path / "theirs"), sparsify_results(sae)
    for dictionary in (loaded, ca.as_dictionary(sae), ca.load(loaded.save(tmp_path / "ours"))):
        assert_same(dictionary, *expected)
    back = ca.export_dictionary(loaded, tmp_path / "back", "sparsify")
    assert_same(loaded, *sparsify_results(sparsify.SparseCoder.load_from_disk(back)))


def test_from_one_library_to_the_other(lens, sparsify, tmp_path):
    sae = new_lens(lens, "TopK", k=5, apply_b_dec_to_input=False, rescale_acts_by_decoder_norm=True)
    folder = ca.export_dictionary(ca.as_dictionary(sae), tmp_path, "sparsify")
    theirs = sparsify_results(sparsify.SparseCoder.load_from_disk(folder))
    torch.testing.assert_close(theirs, lens_results(sae), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [*FAMILIES, "pca"])
def test_ours_runs_in_sae_lens(lens, tmp_path, kind):
    x = 100 + 30 * X
    if kind == "pca":
        ours = ca.fit_dictionary(x, kind, n_atoms=8)
    else:
        ours = ca.fit_sae(x, kind, k=4, steps=100, device="cpu")
    theirs = lens.SAE.load_from_disk(ca.export_dictionary(ours, tmp_path))
    x = untied(ours, x)
    assert_same(ours, *lens_results(theirs, x), x)


@pytest.mark.parametrize("kind", ["topk", "archetypal", "transcoder"])
def test_ours_runs_in_sparsify(sparsify, tmp_path, kind):
    x, options = 100 + 30 * X, {"k": 4, "steps": 100, "device": "cpu"}
    if kind == "transcoder":
        ours = ca.fit_transcoder(x, 50 * X.sin(), **options)
    else:
        ours = ca.fit_sae(x, kind, **options)
    theirs = sparsify.SparseCoder.load_from_disk(ca.export_dictionary(ours, tmp_path, "sparsify"))
    x = untied(ours, x)
    assert_same(ours, *sparsify_results(theirs, x), x)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SAE", {}),
        ("SAE", {"encoder_module": "mlp_bn_1"}),
        ("TopKSAE", {"top_k": 5}),
        ("BatchTopKSAE", {"top_k": 5 * len(X)}),
        ("JumpSAE", {}),
        ("MpSAE", {"k": 4}),
        ("RATopKSAE", {"top_k": 5, "points": X[:60]}),
        ("RAJumpSAE", {"points": X[:60]}),
    ],
)
def test_overcomplete(overcomplete, name, options, is_training):
    sae = getattr(overcomplete, name)(WIDTH, ATOMS, **options)
    sae(X)  # sets running statistics
    sae.train(is_training)
    before = {key: value.clone() for key, value in sae.state_dict().items()}
    dictionary = ca.as_dictionary(sae)
    alone = dictionary.encode(X[:1])
    assert sae.training == is_training
    torch.testing.assert_close(sae.state_dict(), before, rtol=0, atol=0)
    sae.eval()
    _, codes, rebuilt = sae(X)
    assert_same(dictionary, codes, rebuilt)
    torch.testing.assert_close(alone, codes[:1].detach(), rtol=1e-4, atol=1e-4)


def test_overcomplete_without_its_threshold(overcomplete):
    with pytest.raises(ca.InputError, match="running_threshold"):
        ca.as_dictionary(overcomplete.BatchTopKSAE(WIDTH, ATOMS))


@pytest.mark.filterwarnings("ignore")
def test_saev(tmp_path):
    nn, config = (pytest.importorskip(f"saev.{name}") for name in ("nn", "config"))
    sae = scrambled(nn.SparseAutoencoder(config.SparseAutoencoder(d_vit=WIDTH, exp_factor=4)))
    nn.dump(str(tmp_path / "sae.pt"), sae)
    (tmp_path / "config.json").write_text(json.dumps(asdict(config.Train(sae=sae.cfg))))
    mean = X.mean(0)
    rebuilt, codes, _ = nn.load(str(tmp_path / "sae.pt"))((X - mean) / 2)
    loaded = ca.load(tmp_path, mean=mean, scale=2)
    assert_same(loaded, codes, mean + 2 * rebuilt)
    assert loaded.source == {"hook_name": "blocks.-2.hook_resid_post", "tokens": "patches"}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, ()) for name in ("AutoEncoder", "AutoEncoderNew")),
        *((name, ()) for name in ("GatedAutoEncoder", "JumpReluAutoEncoder")),
        *((name, (5,)) for name in ("AutoEncoderTopK", "BatchTopKSAE")),
        ("MatryoshkaBatchTopKSAE", (5, [8, ATOMS - 8])),
    ],
)
def test_dictionary_learning(tmp_path, name, arguments):
    utils = pytest.importorskip("dictionary_learning.utils")
    torch.save(
        scrambled(getattr(utils, name)(WIDTH, ATOMS, *arguments)).state_dict(), tmp_path / "ae.pt"
    )
    trainer = {"dict_class": name, "activation_dim": WIDTH, "dict_size": ATOMS, "k": 5}
    (tmp_path / "config.json").write_text(json.dumps({"trainer": trainer}))
    sae, _ = utils.load_dictionary(str(tmp_path), "cpu")
    assert_same(ca.load(tmp_path), sae.encode(X), sae(X))


@pytest.mark.parametrize("release", [2, 3])
def test_gemma_scope_as_sae_lens_reads_it(lens, tmp_path, monkeypatch, release):
    """Gemma Scope has no package. SAELens's loaders are what its users run."""
    loaders = lens.loading.pretrained_sae_loaders
    tensors = new_lens(lens, "JumpReLU").state_dict()
    if release == 2:
        names = "google/gemma-scope-2b-pt-mlp", "layer_20/width_16k/average_l0_71"
    else:
        names = "google/gemma-scope-2-1b-pt", "attn_out/layer_7_width_16k_l0_small"
    (folder := tmp_path.joinpath(*names)).mkdir(parents=True)
    if release == 2:
        np.savez(folder / "params.npz", **{name: value.numpy() for name, value in tensors.items()})
    else:
        save_file(
            {name.lower(): value for name, value in tensors.items()}, folder / "params.safetensors"
        )
        config = {"architecture": "jump_relu", "model_name": "google/gemma-3-1b-pt"}
        (folder / "config.json").write_text(json.dumps(config))

    def download(repo_id, filename, subfolder="", **_):
        return str(tmp_path / repo_id / subfolder / filename)

    monkeypatch.setattr(loaders, "hf_hub_download", download)
    monkeypatch.setattr(
        loaders, "get_safetensors_tensor_shapes", lambda *_: {"w_enc": [WIDTH, ATOMS]}
    )
    loader = getattr(loaders, f"gemma_{release}_sae_huggingface_loader")
    config, state, _ = loader(*names, cfg_overrides={"d_in": WIDTH, "d_sae": ATOMS})
    sae = lens.SAE.from_dict(loaders.handle_config_defaulting(config))
    sae.load_state_dict(state)
    loaded = ca.load(folder)
    assert_same(loaded, *lens_results(sae))
    assert loaded.source["hook_name"] == sae.cfg.metadata.hook_name

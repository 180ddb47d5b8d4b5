"""Look-alikes of released checkpoints, against each library's formula. tests/peers runs some."""

import argparse
import json
import os
from functools import partial

import huggingface_hub
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import centroid_affinity as ca
from centroid_affinity.core.devices import generator

D, N, DRAW = 6, 24, generator(0)
X = 1 + torch.randn(50, D, generator=DRAW)
SHAPES = {"W_enc": (D, N), "b_enc": (N,), "W_dec": (N, D), "b_dec": (D,)}
T = {name: torch.randn(shape, generator=DRAW) for name, shape in SHAPES.items()}
W, B, ATOMS, OFFSET = T.values()
THRESHOLD, R, B_MAG, B_GATE = torch.rand(4, N, generator=DRAW).clone()
PLAIN, CENTRED = X @ W + B, (X - OFFSET) @ W + B
GATED = ((X - OFFSET) @ W + B_GATE > 0) * ((X - OFFSET) @ W * R.exp() + B_MAG).relu()


def top(pre_acts, k=3):
    return pre_acts.relu() * (pre_acts >= pre_acts.topk(k).values[:, -1:])


def written(folder, file, tensors, config=None, header=None):
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    if file.endswith(".npz"):
        np.savez(folder / file, **{name: np.asarray(value) for name, value in tensors.items()})
    elif file.endswith(".safetensors"):
        save_file({name: value.clone() for name, value in tensors.items()}, folder / file)
    else:
        with (folder / file).open("wb") as out:
            out.write(b"" if header is None else json.dumps(header).encode() + b"\n")
            torch.save(tensors, out)
    return folder


def assert_gives(sae, codes, rebuilt=None, x=X):
    rebuilt = codes @ ATOMS + OFFSET if rebuilt is None else rebuilt
    torch.testing.assert_close((sae.encode(x), sae(x)), (codes, rebuilt), atol=1e-3, rtol=1e-4)


def schema(number, name, **params):
    activation = {"cls": name, "params": params}
    return {"schema": number, "cfg": {"d_model": D, "d_sae": N, "activation": activation}}


OLD_SAEV = {"d_vit": D, "exp_factor": 4, "sparsity_coeff": 4e-4, "seed": 7}
PRISMA = {"d_in": D, "expansion_factor": 4, "activation_fn_str": "relu", "lr": 0.1}
PRISMA |= {"normalize_activations": None}
GEMMA = {**T, "threshold": THRESHOLD}
LOWER = {name.lower(): value for name, value in GEMMA.items()}
LINEAR = {"encoder.weight": W.T, "encoder.bias": B, "decoder.weight": ATOMS.T}
RUNNING = {"k": torch.tensor(3), "threshold": torch.tensor(0.7)}


def learned(kind, **more):
    return {"trainer": {"dict_class": kind, "activation_dim": D, "dict_size": N, "k": 3, **more}}


@pytest.mark.parametrize(
    ("header", "more", "codes"),
    [
        (OLD_SAEV, {}, CENTRED.relu()),
        ({"schema": 1, "cls": "Relu", "cfg": OLD_SAEV}, {}, CENTRED.relu()),
        (schema(2, "Relu"), {}, PLAIN.relu()),
        (schema(5, "TopK", top_k=3, key="top-k"), {}, top(PLAIN)),
        (
            schema(5, "BatchTopK"),
            {"activation.threshold": torch.tensor(0.7)},
            PLAIN * (PLAIN > 0.7),
        ),
    ],
)
def test_saev(tmp_path, header, more, codes):
    written(tmp_path, "sae.pt", T | more, header=header)
    for path in (tmp_path, tmp_path / "sae.pt"):
        assert_gives(ca.load(path), codes)


@pytest.mark.parametrize(("header", "pre_acts"), [(OLD_SAEV, CENTRED), (schema(5, "Relu"), PLAIN)])
def test_a_mean_and_scale_that_the_file_lacks(tmp_path, header, pre_acts):
    run = {"data": {"layer": -2, "patches": "cls", "scale_mean": True, "scale_norm": "norm.pt"}}
    folder, mean = written(tmp_path / "a", "sae.pt", T, run, header), 5 * torch.arange(6.0)
    with pytest.raises(ca.InputError, match=r"scale_mean=True.*mean=\.\.\., scale="):
        ca.load(folder)
    sae, codes = ca.load(folder, mean=mean.numpy(), scale=torch.tensor(2.5)), pre_acts.relu()
    copies = sae.save(tmp_path / "b"), ca.export_dictionary(sae, tmp_path / "c")
    for found in (sae, *map(ca.load, copies)):
        assert_gives(found, codes, mean + 2.5 * (codes @ ATOMS + OFFSET), mean + 2.5 * X)
        assert found.source == {"hook_name": "blocks.-2.hook_resid_post", "tokens": "cls"}
    for path, options, message in [
        (folder, {"mean": mean[:5], "scale": 1}, r"mean must have shape \[6\]"),
        (folder, {"mean": mean, "scale": 0}, "scale must be a positive"),
        (folder, {"mean": mean / 0, "scale": 1}, "NaN or infinity in mean"),
        (folder, {"mean": mean}, "scale_norm='norm.pt'"),
        (folder, {"scale": 2}, "scale_mean=True"),
        (copies[0], {"scale": 2}, "is ours"),
    ]:
        with pytest.raises(ca.InputError, match=message):
            ca.load(path, **options)


def test_prisma(tmp_path):
    topk = {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}}
    gate = {"r_mag": R, "b_mag": B_MAG, "b_gate": B_GATE}
    for config, more, codes in [
        ({}, {}, CENTRED.relu()),
        (topk, {}, top(CENTRED)),
        ({"architecture": "gated"}, gate, GATED),
    ]:
        assert_gives(ca.load(written(tmp_path, "weights.pt", T | more, PRISMA | config)), codes)
    config = {key: value for key, value in PRISMA.items() if key != "normalize_activations"}
    config |= {"hook_point_layer": 9, "layer_subtype": "hook_mlp_out", "use_patches_only": True}
    sae, mean, spread = ca.load(written(tmp_path, "weights.pt", T, config)), X.mean(1), X.std(1)
    codes = (((X - mean[:, None]) / (spread[:, None] + 1e-5) - OFFSET) @ W + B).relu()
    assert_gives(sae, codes, (codes @ ATOMS + OFFSET) * spread[:, None] + mean[:, None])
    assert sae.source == {"hook_name": "blocks.9.hook_mlp_out", "tokens": "patches"}


@pytest.mark.parametrize(
    ("path", "config", "model", "hook"),
    [
        ("gemma-scope-2b-pt-res/layer_20/w", None, "gemma-2-2b", "blocks.20.hook_resid_post"),
        ("gemma-scope-9b-it-mlp/layer_9/w", None, "gemma-2-9b-it", "blocks.9.hook_mlp_out"),
        ("gemma-scope-2b-pt-att/layer_0/w", None, "gemma-2-2b", "blocks.0.attn.hook_z"),
        ("mine/layer_20", None, None, None),
        ("two/resid_post_all/layer_5_width_16k", {}, None, "blocks.5.hook_resid_post"),
        ("mine", {"hf_hook_point_in": "m.3.output", "model_name": "google/g"}, "g", "m.3.output"),
    ],
)
def test_gemma_scope(tmp_path, path, config, model, hook):
    files = ("params.npz", GEMMA) if config is None else ("params.safetensors", LOWER)
    sae = ca.load(written(tmp_path / path, *files, config or None))
    assert_gives(sae, PLAIN * (PLAIN > THRESHOLD))
    assert sae.source.get("model_name") == (model and f"google/{model}")
    assert sae.source.get("hook_name") == hook and sae.source["prepend_bos"]


def test_dictionary_learning(tmp_path):
    gate = {"r_mag": R, "mag_bias": B_MAG, "gate_bias": B_GATE, "decoder_bias": OFFSET}
    above = CENTRED * (CENTRED > 0.7)
    for kind, (tensors, codes) in {
        "AutoEncoderNew": (LINEAR | {"decoder.bias": OFFSET}, PLAIN.relu()),
        "GatedAutoEncoder": ({"encoder.weight": W.T, "decoder.weight": ATOMS.T, **gate}, GATED),
        "JumpReluAutoEncoder": (GEMMA, PLAIN * (PLAIN > THRESHOLD)),
        "AutoEncoderTopK": (LINEAR | RUNNING | {"b_dec": OFFSET}, top(CENTRED)),
        "BatchTopKSAE": (LINEAR | RUNNING | {"b_dec": OFFSET}, above),
        "MatryoshkaBatchTopKSAE": (T | RUNNING | {"group_sizes": torch.tensor([4, 20])}, above),
    }.items():
        assert_gives(ca.load(written(tmp_path, "ae.pt", tensors, learned(kind))), codes)
    for name, side, hook in [
        ("resid_post_layer_8", "out", "blocks.8.hook_resid_post"),
        (None, "in", "blocks.8.hook_resid_pre"),
        ("layers.8.mlp", "in", "layers.8.mlp.input"),
    ]:
        config = learned("AutoEncoder", layer=8, lm_name="a/b", submodule_name=name)
        config["buffer"] = {"io": side}
        sae = ca.load(written(tmp_path, "ae.pt", LINEAR | {"bias": OFFSET}, config))
        assert sae.source == {"model_name": "a/b", "hook_name": hook}
    assert_gives(sae, CENTRED.relu() * ATOMS.norm(dim=1), CENTRED.relu() @ ATOMS + OFFSET)
    torch.testing.assert_close(sae.atoms, F.normalize(ATOMS))


UNSET = T | {"threshold": torch.tensor(-1.0)}


@pytest.mark.parametrize(
    ("file", "tensors", "config", "header", "message"),
    [
        ("sae.pt", T, None, schema(5, "JumpRelu"), "activation='JumpRelu'"),
        ("sae.pt", T, None, schema(2, "BatchTopK"), "without its running threshold"),
        ("sae.pt", T, None, schema(6, "Relu"), "schema 6"),
        ("sae.pt", T, None, OLD_SAEV | {"whiten": True}, "whiten=True"),
        ("sae.pt", T, {"data": {"clamp": 10.0}}, OLD_SAEV, "clamp=10.0"),
        ("sae.pt", T, None, None, "sae.pt is damaged"),
        ("weights.pt", T, PRISMA | {"is_transcoder": True}, None, "is_transcoder=True"),
        ("weights.pt", T, PRISMA | {"activation_fn_str": "tanh-relu"}, None, "'tanh-relu'"),
        ("weights.pt", T, PRISMA | {"architecture": "jumprelu"}, None, "'jumprelu'"),
        ("weights.pt", T, None, None, "config.json is missing.*as_dictionary"),
        ("weights.pt", [W], PRISMA, None, "not a state_dict"),
        ("weights.pt", {"cfg": argparse.Namespace()}, PRISMA, None, r"argparse\.Namespace"),
        ("params.safetensors", LOWER, {"type": "transcoder"}, None, "type='transcoder'"),
        ("params.safetensors", LOWER, {"affine_connection": True}, None, "affine_connection"),
        ("params.npz", T, None, None, "no tensor threshold"),
        ("params.npz", GEMMA | {"b_dec": np.array([{}])}, None, None, "Object arrays"),
        ("ae.pt", T, learned("IdentityDict"), None, "dict_class='IdentityDict'"),
        ("ae.pt", UNSET, learned("BatchTopKSAE"), None, "never set"),
        ("ae.pt", T, learned("AutoEncoder") | {"buffer": {"io": "in_and_out"}}, None, "in_and_out"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(
    tmp_path, file, tensors, config, header, message
):
    with pytest.raises(ca.CentroidAffinityError, match=message):
        ca.load(written(tmp_path, file, tensors, config, header))


def test_a_gemma_scope_transcoder_is_known_by_its_path(tmp_path):
    folder = written(tmp_path / "gemma-scope-2b-pt-transcoders/layer_3/w", "params.npz", GEMMA)
    with pytest.raises(ca.InputError, match="transcoder"):
        ca.load(folder)


def test_no_code_in_a_file_is_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ca.FormatError, match="could run code"):
        ca.load(written(tmp_path, "sae.pt", {"W_enc": MakesAFolder()}, header=OLD_SAEV))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["sae.pt", "ae.pt", "params.npz"])
def test_a_cut_file_is_named(tmp_path, file):
    header = OLD_SAEV if file == "sae.pt" else None
    whole = (written(tmp_path, file, T, {}, header) / file).read_bytes()
    for content in (b"", whole[:30], whole[:-40], b"version https://git-lfs.github.com/spec/v1\n"):
        (tmp_path / file).write_bytes(content)
        with pytest.raises(ca.FormatError, match=f"{file} is damaged.*git lfs pull") as caught:
            ca.load(tmp_path)
        assert "weights_only" not in str(caught.value)


def test_one_name_fetches_one_autoencoder_of_a_repository(tmp_path, monkeypatch):
    repository, asked = tmp_path / "models--google--gemma-scope-2b-pt-res", []
    snapshot = repository / "snapshots" / ("a" * 40)
    for layer in (1, 12):
        written(snapshot / f"layer_{layer}/width_16k", "params.npz", GEMMA)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    local = partial(huggingface_hub.snapshot_download, cache_dir=tmp_path, local_files_only=True)

    def download(name, **options):
        asked.append(options["allow_patterns"])
        return local(name, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.npz")]
    for end in ("", "/params.npz"):
        sae = ca.load(f"google/gemma-scope-2b-pt-res/layer_1/width_16k{end}")
        assert sae.source["hook_name"] == "blocks.1.hook_resid_post"
        fetched = huggingface_hub.utils.filter_repo_objects(files, allow_patterns=asked[-1])
        assert list(fetched) == ["layer_1/width_16k/params.npz"]

"""Plain atoms, and other libraries' checkpoints. tests/peers runs the libraries themselves."""

import json
import shutil
from functools import partial

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import generator, seeded
from centroid_affinity.dictionaries.families import FAMILIES

X = 100 + 30 * torch.randn(300, 6, generator=generator(1))
FILES = {"sae_lens": "sae_weights.safetensors", "sparsify": "sae.safetensors"}
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture(scope="module")
def sae():
    return ca.fit_sae(X, k=3, steps=30)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The real client, kept to a local cache. It lists the files that each call asked for."""
    cache, asked = tmp_path / "hub", []
    local = partial(huggingface_hub.snapshot_download, cache_dir=cache, local_files_only=True)

    def download(name, **options):
        asked.append(options["allow_patterns"])
        return local(name, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return cache / "models--lab--saes", asked


def edited(sae, folder, library, settings=(), tensors=()):
    """An export, with some settings and tensors replaced; `None` removes one."""
    ca.export_dictionary(sae, folder, library, overwrite=True)
    config = json.loads((folder / "cfg.json").read_text()) | dict(settings)
    weights = {k: v.clone() for k, v in load_file(folder / FILES[library]).items()} | dict(tensors)
    (folder / "cfg.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
    save_file({k: v for k, v in weights.items() if v is not None}, folder / FILES[library])
    return folder


@pytest.mark.parametrize("library", FILES)
@pytest.mark.parametrize("kind", [*FAMILIES, "pca", "kmeans", "nmf", "archetypes"])
def test_an_export_is_the_same_dictionary_or_is_refused(tmp_path, kind, library):
    ours = ca.as_transformer(kind, n_atoms=12 if kind in FAMILIES else 4, k=3, steps=40)
    ours, out = ours.fit(X[:150].abs()).dictionary_, tmp_path / "out"
    fits = {"sae_lens": [*FAMILIES, "pca"], "sparsify": ["topk", "archetypal"]}
    if kind not in fits[library]:
        with pytest.raises(ca.InputError, match=r"Neither format|format='sae_lens'"):
            ca.export_dictionary(ours, out, library)
        assert not out.exists()
        return
    again = ca.load(ca.export_dictionary(ours, out, library))
    torch.testing.assert_close(again.encode(X), ours.encode(X), rtol=1e-4, atol=2e-3)
    torch.testing.assert_close(again(X), ours(X), rtol=1e-4, atol=2e-3)
    assert again.encode(X[:0]).shape == (0, len(ours.atoms))


@pytest.mark.parametrize(
    ("library", "option", "value"),
    [
        ("sae_lens", "architecture", "temporal"),
        ("sae_lens", "normalize_activations", "expected_average_only_in"),
        ("sae_lens", "normalize_activations", "covariance_whitening"),
        ("sae_lens", "reshape_activations", "heads"),
        ("sae_lens", "an_option_of_the_future", 2),
        ("sparsify", "activation", "batchtopk"),
        ("sparsify", "signed", True),
    ],
)
def test_an_unsupported_option_is_refused_by_name(sae, tmp_path, library, option, value):
    with pytest.raises(ca.InputError, match=f"{option}={value!r}"):
        ca.load(edited(sae, tmp_path, library, {option: value}))


def test_files_from_before_sae_lens_6(sae, tmp_path):
    old = {"metadata": None, "k": None, "architecture": "standard", "lr": 0.1, "hook_point": "mlp"}
    old |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}}
    loaded = ca.load(edited(sae, tmp_path, "sae_lens", old, {"scaling_factor": torch.ones(12)}))
    assert torch.allclose(loaded.encode(X), sae.encode(X), atol=2e-3)
    for settings, tensors, message in [
        ({"activation_fn_str": "tanh-relu"}, {}, "tanh-relu"),
        ({"normalize_activations": True}, {}, "expected_average_only_in"),
        ({}, {"scaling_factor": torch.full([12], 2.0)}, "finetuning_scaling_factor"),
    ]:
        with pytest.raises(ca.InputError, match=message):
            ca.load(edited(sae, tmp_path, "sae_lens", old | settings, tensors))


@pytest.mark.parametrize("library", FILES)
@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"d_in": 7}, {}, "settings imply"),
        ({"d_in": 10**12}, {}, "settings imply"),
        ({"d_in": None}, {}, "d_in is missing"),
        ({"k": None}, {}, "k is missing"),
        ({"k": 13}, {}, "k cannot be 13"),
        ({"k": "3"}, {}, "k cannot be '3'"),
        ({}, {"b_dec": None}, "no tensor b_dec"),
        ({}, {"b_dec": torch.full([6], torch.nan)}, "b_dec does not hold finite"),
        ({}, {"b_dec": torch.zeros(6, dtype=torch.int8)}, "b_dec does not hold finite"),
        ({}, {"W_skip": torch.eye(6)}, "no use for the tensors 'W_skip'"),
    ],
)
def test_mismatched_files(sae, tmp_path, library, settings, tensors, message):
    with pytest.raises(ca.FormatError, match=message):
        ca.load(edited(sae, tmp_path, library, settings, tensors))


@pytest.mark.parametrize("library", FILES)
def test_damaged_files_are_named(sae, tmp_path, library):
    for name in ("cfg.json", FILES[library]):
        whole = (ca.export_dictionary(sae, tmp_path, library, overwrite=True) / name).read_bytes()
        for content in (b"", whole[:20], whole[:-8], b"[]", b"\xff\xfe\xfd"):
            (tmp_path / name).write_bytes(content)
            with pytest.raises(ca.FormatError, match=f"{name} is damaged"):
                ca.load(tmp_path)
    (tmp_path / FILES[library]).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ca.FormatError, match="git lfs pull"):
        ca.load(tmp_path)
    (ca.export_dictionary(sae, tmp_path, library, overwrite=True) / "cfg.json").unlink()
    with pytest.raises(ca.FormatError, match=r"cfg\.json is missing"):
        ca.load(tmp_path)


def test_a_newer_format(sae, tmp_path):
    with pytest.raises(ca.FormatError, match=r"SAELens 7\.0\.0.*Upgrade"):
        ca.load(edited(sae, tmp_path, "sae_lens", {"metadata": {"sae_lens_version": "7.0.0"}}))


def test_half_precision_weights_are_widened(sae, tmp_path):
    rounded = sae.atoms.bfloat16()
    loaded = ca.load(edited(sae, tmp_path, "sparsify", {}, {"W_dec": rounded}))
    assert torch.equal(loaded.atoms, rounded.float())


def test_codes_that_do_not_determine_the_reconstruction(sae, tmp_path):
    scaled = ca.load(
        edited(sae, tmp_path / "a", "sae_lens", {"normalize_activations": "layer_norm"})
    )
    with pytest.raises(ca.InputError, match=r"Call dictionary\(x\)"):
        scaled.decode(scaled.encode(X))
    expected = 1 - (scaled(X) - X).square().sum() / (X - X.mean(0)).square().sum()
    assert ca.evaluate(scaled, X).explained_variance == pytest.approx(float(expected), rel=1e-4)
    with pytest.raises(ca.InputError, match="transcoder"):
        ca.evaluate(ca.load(edited(sae, tmp_path / "b", "sparsify", {"transcode": True})), X)


def test_our_transcoder_goes_to_sparsify(tmp_path):
    ours = ca.fit_transcoder(X, (X / 30).sin(), k=3, steps=30)
    again = ca.load(ca.export_dictionary(ours, tmp_path, "sparsify"))
    torch.testing.assert_close((again.encode(X), again(X)), (ours.encode(X), ours(X)))
    narrow = ca.fit_transcoder(X, X[:, :2], steps=0)
    for dictionary, library in [(ours, "sae_lens"), (narrow, "sparsify")]:
        with pytest.raises(ca.InputError, match="format='sparsify'"):
            ca.export_dictionary(dictionary, tmp_path / "other", library)
    with pytest.raises(ca.InputError, match="transcoder"):
        ca.evaluate(ours, X)


def test_a_folder_holds_one_thing(sae, tmp_path):
    for folder in (sae.save(tmp_path / "a"), ca.export_dictionary(sae, tmp_path / "b", "sparsify")):
        with pytest.raises(ca.InputError, match="already holds"):
            ca.export_dictionary(sae, folder, "sae_lens", overwrite=True)
    shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
    with pytest.raises(ca.InputError, match="a folder of its own"):
        ca.load(tmp_path / "b")


def test_a_repository_with_subfolders_and_revisions(sae, hub):
    (repository, asked), older = hub, ca.fit_sae(X, k=2, steps=0)
    (repository / "refs").mkdir(parents=True)
    for (revision, commit), one in zip(COMMITS.items(), (sae, older), strict=True):
        (repository / "refs" / revision).write_text(commit)
        snapshot = one.save(repository / "snapshots" / commit)
        for library in FILES:
            ca.export_dictionary(one, snapshot / "layers.[3]" / library, library)
    for subfolder in (None, "layers.[3]/sae_lens", "layers.[3]/sparsify/"):
        assert torch.equal(ca.load("lab/saes", subfolder=subfolder).atoms, sae.atoms)
        for revision in ("v1", COMMITS["v1"]):
            found = ca.load("lab/saes", subfolder=subfolder, revision=revision)
            assert torch.equal(found.atoms, older.atoms)
    files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.*")]
    fetched = huggingface_hub.utils.filter_repo_objects(files, allow_patterns=asked[-1])
    assert sorted(fetched) == [f"layers.[3]/sparsify/{f}" for f in ("cfg.json", "sae.safetensors")]
    for options, message in [
        ({"subfolder": "layers.4"}, "'layers.4'"),
        ({"revision": "v9"}, "'v9'"),
    ]:
        with pytest.raises(ca.NotFoundError, match=message):
            ca.load("lab/saes", **options)
    shutil.rmtree(repository)
    with pytest.raises(ca.NotFoundError, match="no folder lab/saes, and Hugging Face"):
        ca.load("lab/saes")


def test_a_slip_in_a_path_stays_on_this_machine(sae, tmp_path, hub):
    ca.export_dictionary(sae, tmp_path / "runs/one")
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled/cfg.json").touch()
    for name, message in {
        "runs/oen": "runs/oen",
        "runs": "Did you mean 'runs/one'",
        "runs/one/cfg.json": "name its folder",
        "./lab/saes": "lab/saes",
        "pickled": "known formats.*saev.*as_dictionary",
    }.items():
        with pytest.raises(ca.NotFoundError, match=message):
            ca.load(name)
    for options in ({"revision": "main"}, {"subfolder": "../one"}):
        with pytest.raises(ca.InputError, match=next(iter(options))):
            ca.load("runs/one", **options)
    assert not hub[1]


def test_a_plain_encoder_is_borrowed_and_given_back():
    with seeded(0):
        layers = nn.ReLU(inplace=True), nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.ReLU()
        encoder, atoms, x = nn.Sequential(*layers), torch.randn(9, 6), X - 100
    dictionary = ca.as_dictionary(atoms=atoms, encode=encoder, offset=x.mean(0)).double().float()
    codes, scores = dictionary.encode(x), ca.evaluate(dictionary, x)
    assert encoder.training and encoder[2].num_batches_tracked == 0 and x.min() < 0
    expected = encoder.eval()(x.clone()).detach()
    error = (expected @ atoms + x.mean(0) - x).square().sum() / (x - x.mean(0)).square().sum()
    assert torch.allclose(codes, expected)
    assert scores.explained_variance == pytest.approx(1 - float(error), rel=1e-4)
    with pytest.raises(ca.InputError, match="code is never saved"):
        dictionary.save("anywhere")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encode": None}, "both atoms and encode"),
        ({"encode": "relu"}, "encode must be a function"),
        ({"encode": lambda x: x[:, :2]}, r"\[300, 6\], not \[300, 2\]"),
        ({"encode": lambda x: x / 0}, "NaN or infinity"),
        ({"encode": lambda x: -x}, "signed=True"),
        ({"encode": lambda x: (x, x[0])}, "must be a tensor"),
        ({"offset": [1.0]}, r"offset must have shape \[6\]"),
        ({"atoms": torch.eye(5)}, "width 6"),
        ({"sae": nn.Linear(2, 2), "atoms": None, "encode": None}, "not a Linear"),
    ],
)
def test_plain_atoms_are_checked(options, message):
    with pytest.raises(ca.CentroidAffinityError, match=message):
        ca.as_dictionary(**{"atoms": torch.eye(6), "encode": torch.relu, **options}).encode(X)

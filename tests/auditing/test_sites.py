"""A dictionary's recorded site in real architectures, and the check on its rows."""

import json
import warnings
from dataclasses import replace
from itertools import product

import pytest
import timm
import torch
import torchvision
import transformers as hf
from safetensors.torch import load_file, save_file

import centroid_affinity as ca
from centroid_affinity.auditing.sites import RecordedSite, is_recorded_place, recorded_site
from centroid_affinity.auditing.wrong_rows import check_pilot, check_reconstruction
from centroid_affinity.core.devices import generator, seeded
from centroid_affinity.features.extraction import Extraction, Request
from centroid_affinity.features.tokens import TokenChoice

SIZE = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
TEXT = SIZE | {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 8}
IMAGE = SIZE | {"image_size": 16, "patch_size": 4}
IDS = torch.randint(50, (2, 7), generator=generator(0))
PIXELS = torch.randn(40, 3, 16, 16, generator=generator(0))
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=3, n_head=2)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)),
    "gemma2": lambda: hf.Gemma2Model(hf.Gemma2Config(**TEXT)),
    "gemma3": lambda: hf.Gemma3TextModel(hf.Gemma3TextConfig(**TEXT)),
    "neox": lambda: hf.GPTNeoXModel(hf.GPTNeoXConfig(**SIZE, use_parallel_residual=False)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**IMAGE)),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**IMAGE)),
    "clip": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**IMAGE)),
    "timm": lambda: timm.models.VisionTransformer(
        16, 4, embed_dim=16, depth=3, num_heads=2, init_values=0.5
    ),
    "torchvision": lambda: torchvision.models.VisionTransformer(16, 4, 3, 2, 16, 24),
}


@torch.no_grad()
def built(name):
    """With every weight random, so that no gain of 1 hides a module that was skipped."""
    with seeded(0):
        model = MODELS[name]().eval()
        for weight in model.parameters():
            weight.normal_(std=0.4)
    return model


def reading(**source):
    sae = ca.as_dictionary(atoms=torch.eye(16), encode=torch.relu)
    sae.source = source
    return sae


@torch.no_grad()
def at(model, hook, x):
    site, seen = recorded_site(reading(hook_name=hook), model), []

    def keep(module, args, kwargs, output):
        value = (*args, *kwargs.values()) if site.space == "inputs" else output
        seen.append((value[0] if isinstance(value, tuple) else value).clone())

    module = model.get_submodule(site.component)
    with module.register_forward_hook(keep, with_kwargs=True):
        model(x)
    return seen[0], module


@pytest.mark.parametrize("name", MODELS)
def test_the_sites_of_a_block_add_up(name):
    model = built(name)
    x = IDS if getattr(model, "main_input_name", "") == "input_ids" else PIXELS[:2]
    parts = "resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"
    pre, attn, mid, mlp, post = (at(model, f"blocks.1.hook_{part}", x)[0] for part in parts)
    torch.testing.assert_close((pre + attn, mid + mlp), (mid, post), atol=1e-4, rtol=1e-4)
    assert torch.equal(at(model, "blocks.-3.hook_resid_post", x)[0], pre)
    if hasattr(model, "config"):
        assert torch.equal(model(x, output_hidden_states=True).hidden_states[1], pre)
    if name in ("gpt2", "llama", "neox", "vit", "clip"):  # where nothing follows the projections
        for hook, added in {"attn.hook_z": attn, "mlp.hook_post": mlp}.items():
            rows, projection = at(model, f"blocks.1.{hook}", x)
            torch.testing.assert_close(projection(rows), added)


@pytest.mark.parametrize(
    ("name", "hook", "component", "space"),
    [
        ("gpt2", "h.1.mlp", "transformer.h.1.mlp", "activations"),
        ("gpt2", "transformer.h.1", "transformer.h.1", "activations"),
        ("llama", "embed_tokens", "model.embed_tokens", "activations"),
        ("neox", "gpt_neox.layers.2", "layers.2", "activations"),
        ("gemma3", "model.layers.1.output", "layers.1", "activations"),
        ("gemma3", "model.layers.1.self_attn.o_proj.input", "layers.1.self_attn.o_proj", "inputs"),
    ],
)
def test_a_module_is_found_with_or_without_its_prefix(name, hook, component, space):
    assert recorded_site(reading(hook_name=hook), built(name)) == RecordedSite(
        component, space, "all"
    )


def test_what_cannot_be_mapped_is_refused_by_name():
    gpt2, bert = built("gpt2"), hf.BertModel(hf.BertConfig(**SIZE))
    t5 = hf.T5Model(hf.T5Config(d_model=8, d_ff=8, num_layers=2, num_heads=1))
    for model, hook, more in [
        (gpt2, "blocks.3.hook_resid_pre", {}),
        (gpt2, "blocks.1.attn.hook_q", {}),
        (gpt2, "hook_embed", {}),
        (gpt2, "layers.1", {}),
        (gpt2, "blocks.1.attn.hook_z", {"weight_processing": ["fold_value_biases"]}),
        (bert, "blocks.1.hook_mlp_out", {}),
        (t5, "blocks.1.hook_resid_post", {}),
        (torchvision.models.resnet18(), "blocks.1.hook_resid_post", {}),
    ]:
        with pytest.raises(ca.InputError, match=hook):
            recorded_site(reading(hook_name=hook, **more), model)
    with pytest.raises(ca.InputError, match="hook_head_index=0"):
        recorded_site(reading(hook_name="blocks.1.attn.hook_z", hook_head_index=0), gpt2)
    assert recorded_site(reading(hook_name="hook_embed"), gpt2, "a.b").component == "a.b"
    assert recorded_site(reading(), gpt2) == RecordedSite()


def test_a_foreign_site_survives_saving_and_export(tmp_path):
    folder = ca.export_dictionary(ca.fit_sae(PIXELS.view(-1, 16), k=2, steps=0), tmp_path / "a")
    config, gpt2 = json.loads((folder / "cfg.json").read_text()), built("gpt2")
    names = {"model_name": "gpt2-small", "hook_name": "blocks.2.hook_resid_pre"}
    loaded_with = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    uncentred = {"model_from_pretrained_kwargs": {"center_writing_weights": False}}
    new = {"sae_lens_version": "6.1.0", "prepend_bos": True, **names}
    for n, (settings, centred) in enumerate(
        [
            ({"metadata": new | loaded_with}, True),
            ({"metadata": new | uncentred}, False),
            ({"metadata": new}, None),
            (names, True),  # from before SAELens recorded how the model was loaded
        ]
    ):
        bare = {key: value for key, value in config.items() if key != "metadata"}
        (folder / "cfg.json").write_text(json.dumps(bare | settings))
        sae, out = ca.load(folder), tmp_path / str(n)
        copies = [ca.export_dictionary(sae, out / f, f) for f in ("sae_lens", "sparsify")]
        expected = "transformer.h.2", "inputs", "all", centred, True, None, "openai-community/gpt2"
        for found in (sae, *map(ca.load, [*copies, sae.save(out / "ours")])):
            assert recorded_site(found, gpt2) == RecordedSite(*expected)
    assert recorded_site(sae, built("llama")).centre_rows is False  # RMS norms are never centred


def test_sparsify_s_site_is_its_folder_s_name(tmp_path):
    sae = ca.fit_sae(PIXELS.view(-1, 16), k=2, steps=0)
    (tmp_path / "config.json").write_text(json.dumps({"hookpoints": ["wte"], "model": "a/b"}))
    for name, source in {
        "wte": {"hook_name": "wte", "model_name": "a/b"},
        "h.1.mlp/seed3": {"hook_name": "h.1.mlp"},
        "best": {},
    }.items():
        file = ca.export_dictionary(sae, tmp_path / name, "sparsify") / "cfg.json"
        assert ca.load(file.parent).source == {}  # an export's folder may be called anything
        file.write_text(file.read_text().replace("centroid_affinity_source", "unused"))
        assert ca.load(file.parent).source == source


@pytest.fixture(scope="module")
def vit():
    return built("timm")


@pytest.fixture(scope="module")
def rows(vit):
    return ca.extract(vit, PIXELS, "blocks.1.mlp", spaces="activations", tokens="patches")[
        "activations"
    ]


@pytest.fixture(scope="module")
def sae(rows):
    """Fitted on a plain array, so that it does not know its rows."""
    return ca.fit_sae(rows.tensor(), k=6, steps=300)


def test_our_own_site_survives_export(vit, tmp_path):
    options = {"spaces": "inputs", "tokens": "cls", "centre_rows": True}
    sae = ca.fit_sae(ca.extract(vit, PIXELS, "blocks.2", **options)["inputs"], k=2, steps=0)
    for library in ("sae_lens", "sparsify"):
        site = recorded_site(ca.load(ca.export_dictionary(sae, tmp_path / library, library)), vit)
        assert site == RecordedSite("blocks.2", "inputs", "cls", True, False, None, site.model)


def test_the_right_place_is_named(vit, sae):
    def check(component, tokens="patches"):
        request = Request(component, "activations", TokenChoice(tokens))
        check_pilot(sae, Extraction(vit, PIXELS, request, "cpu"))

    check("blocks.1.mlp")
    with pytest.raises(ca.InputError, match=r"with the activations at component='blocks\.1\.mlp'"):
        check("blocks.2.mlp")
    with pytest.raises(ca.InputError, match="width 16, and these have 64"):
        check("blocks.1.mlp.fc1")


def test_the_missing_units_are_named(rows):
    x = rows.tensor() - rows.tensor().mean(0)
    x = x * 4 / x.norm(dim=1).mean()
    centred = x - x.mean(1, keepdim=True)
    plain, of_centred = (ca.fit_sae(part, k=6, steps=300) for part in (x, centred))
    for sae, wrong, cause in [
        (of_centred, x + 3 * torch.randn(len(x), 1, generator=generator(1)), "centre_rows"),
        (plain, x + 5 * torch.arange(16), "pass mean to load"),
        (plain, x / 50, "scale to load"),
        (plain, x / 50 + torch.arange(16), "pass mean and scale"),
    ]:
        with pytest.raises(ca.InputError, match=cause):
            check_reconstruction(sae, wrong)


def test_poor_and_untrained_dictionaries_pass_on_their_own_rows(rows, sae, tmp_path):
    x = rows.tensor()
    for kind in ("topk", "vanilla", "jumprelu"):
        for steps in (0, 3):
            check_reconstruction(ca.fit_sae(rows, kind, k=1, steps=steps), rows)
            check_reconstruction(ca.fit_sae(x, kind, k=1, steps=steps), x)
    file = ca.export_dictionary(sae, tmp_path) / "sae_weights.safetensors"
    shapes = {name: value.shape for name, value in load_file(file).items()}
    random = {
        name: torch.randn(shapes[name], generator=generator(n)) for n, name in enumerate(shapes)
    }
    save_file(random, file)
    with pytest.raises(ca.InputError, match="times the error of their mean"):
        check_reconstruction(ca.load(tmp_path), x)
    save_file(random | {"b_enc": 0 * random["b_enc"]}, file)
    check_reconstruction(ca.load(tmp_path), x)


def test_a_wrapped_dictionary_stops_on_rows_that_its_offset_does_not_fit(rows, sae):
    x, atoms = rows.tensor(), torch.cat([torch.eye(16), -torch.eye(16)])
    far = x + 100  # so that all-zero codes rebuild them no better than wrong ones

    def encode(x):
        return torch.cat([x, -x], 1).relu()

    with pytest.raises(ca.InputError, match="times the error of their mean"):
        check_reconstruction(
            ca.as_dictionary(atoms=atoms, encode=lambda x: 0 * encode(x), offset=x[0]), far
        )
    with pytest.raises(ca.InputError, match="judged by calibrate"):
        check_reconstruction(
            ca.as_dictionary(atoms=atoms, encode=lambda x: encode(3 * x - 300)), far
        )
    with pytest.warns(ca.CentroidAffinityWarning, match="times the error"):
        bare = ca.as_dictionary(atoms=atoms, encode=lambda x: encode(0.1 * (x - 100)))
        check_reconstruction(bare, far)


@pytest.mark.parametrize(
    ("hook", "component", "space", "expected"),
    [
        ("blocks.2.hook_resid_pre", "transformer.h.2", "inputs", True),
        ("blocks.2.hook_resid_pre", "h.1", "activations", True),
        ("blocks.2.hook_resid_pre", "h.2", "activations", False),
        ("blocks.10.hook_resid_post", "encoder.layers.encoder_layer_10", "activations", True),
        ("model.layers.1.output", "layers.2", "activations", False),
        ("layers.1.mlp", "model.layers.2.mlp", "activations", False),
        ("blocks.1.hook_mlp_out", "h.1.attn", "activations", None),
        ("blocks.2.hook_resid_pre", "h.2.ln_1", "inputs", None),
        ("blocks.2.hook_resid_post", "h.2", "centroids", None),
        ("blocks.-2.hook_resid_post", "h.2", "activations", None),
    ],
)
def test_stored_rows_are_held_against_the_recorded_block(rows, hook, component, space, expected):
    stored = replace(rows, source={"component": component, "space": space})
    assert is_recorded_place(reading(hook_name=hook), stored) is expected


def test_stored_rows_that_differ_from_the_record_are_named(tiny_gpt):
    texts = [" ".join(words) for words in product(["cat", "dog", "red", "not"], repeat=3)]
    options = {"spaces": "inputs", "tokens": "all"}
    right, plain = (
        ca.extract(tiny_gpt, texts, "h.0", **options, **more)["inputs"]
        for more in ({"centre_rows": True, "prepend_bos": True}, {})
    )
    atoms = torch.cat([torch.eye(16), -torch.eye(16)]) @ (torch.eye(16) - 1 / 16)
    sae = ca.as_dictionary(atoms=atoms, encode=lambda x: 0.5 * torch.cat([x, -x], 1).relu())
    sae.source = {"hook_name": "blocks.0.hook_resid_pre", "model_name": "/home/me/runs/gpt2-tuned/"}
    sae.source |= {"prepend_bos": True, "weight_processing": ["center_writing_weights"]}
    for stored, source, message in [
        (plain, {}, "centre_rows and prepend_bos"),
        (right, {"space": "activations"}, "trained on blocks.0.hook_resid_pre"),
        (right, {"model": "distilgpt2"}, "the model gpt2-tuned, and this is distilbert/distilgpt2"),
    ]:
        with pytest.warns(ca.CentroidAffinityWarning, match=message):
            check_reconstruction(sae, replace(stored, source=stored.source | source))
    with warnings.catch_warnings(action="error"):
        check_reconstruction(sae, right)


def test_a_checkpoint_with_no_site_still_reads_single_tokens(sae, tmp_path):
    theirs = ca.load(ca.export_dictionary(sae, tmp_path, "sparsify"))
    assert recorded_site(theirs, built("gpt2"), "h.1") == RecordedSite("h.1", None, "all")


def test_our_own_autoencoder_is_stopped_on_other_preprocessing(vit):
    def rows_of(pixels):
        return ca.extract(vit, pixels, "blocks.0", spaces="inputs", tokens="patches")["inputs"]

    sae = ca.fit_sae(rows_of(PIXELS + 5), k=3, steps=100)
    check_reconstruction(sae, rows_of(PIXELS.flip(2) + 5))
    with pytest.raises(ca.InputError, match="the preprocessing"):
        check_reconstruction(sae, rows_of(PIXELS))

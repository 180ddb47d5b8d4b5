"""On real models, a recorded site gives the rows that the library itself would feed its SAE."""

import os
from types import SimpleNamespace

import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.auditing.sites import recorded_site
from centroid_affinity.features.backbones import open_backbone

pytestmark = [
    pytest.mark.skipif("CENTROID_AFFINITY_DATA" not in os.environ, reason="needs real weights"),
    pytest.mark.filterwarnings("ignore"),
]
TEXTS = ["The river had risen overnight.", "def add(a, b): return a + b"]
HOOKS = ["hook_resid_pre", "hook_attn_out", "hook_resid_mid", "hook_mlp_out", "hook_resid_post"]
HOOKS += ["attn.hook_z", "mlp.hook_post"]


def our_rows(model, data, **source):
    sae = ca.as_dictionary(atoms=torch.eye(2), encode=torch.relu)
    sae.source = source
    site = recorded_site(sae, model)
    options = {"centre_rows": bool(site.centre_rows), "prepend_bos": bool(site.prepend_bos)}
    features = ca.extract(
        model, data, site.component, spaces=site.space, tokens=site.tokens, **options
    )
    return features[site.space].tensor()


@pytest.mark.parametrize("centred", [False, True])
def test_transformer_lens_on_gpt2(centred):
    loading = pytest.importorskip("sae_lens.load_model")
    name, options = "openai-community/gpt2", {"center_writing_weights": centred}
    theirs, ours = (
        loading.load_model("TransformerBridge", name, "cpu", options),
        open_backbone(name),
    )
    with torch.no_grad():
        caches = [theirs.run_with_cache(theirs.to_tokens(t, prepend_bos=True))[1] for t in TEXTS]
    site = {"prepend_bos": True, "weight_processing": [*options] * centred}
    for hook in (f"blocks.8.{part}" for part in HOOKS):
        expected = torch.cat([cache[hook][0, 1:].flatten(1) for cache in caches])
        found = our_rows(ours, TEXTS, hook_name=hook, **site)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_saev_on_dinov2():
    """saev's recorder and choice of tokens, on Hugging Face's copy of the weights."""
    activations = pytest.importorskip("saev.activations")
    ours = open_backbone("facebook/dinov2-with-registers-small")
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    found = {
        tokens: our_rows(ours, images, hook_name="blocks.-2.hook_resid_post", tokens=tokens)
        for tokens in ("cls", "patches")
    }
    vit, hub = ours.model, SimpleNamespace(model=ours.model.config)
    vit.name, vit.get_residuals = "dinov2", lambda: vit.encoder.layer
    vit.get_patches = lambda n: activations.DinoV2.get_patches(hub, n)
    recorder = activations.RecordedVisionTransformer(vit, 256, True, [-2])
    with torch.no_grad():
        vit(images)
    expected = recorder.activations[:, 0]
    torch.testing.assert_close(found["cls"], expected[:, 0], atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(
        found["patches"], expected[:, 1:].flatten(0, 1), atol=1e-3, rtol=1e-4
    )

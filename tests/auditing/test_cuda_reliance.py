"""Reliance and the atoms' contributions are on a GPU what they are on the CPU."""

import numpy as np
import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.auditing.subject import Concepts, open_subject
from centroid_affinity.auditing.usage import judge_usage
from centroid_affinity.features.extraction import Request
from centroid_affinity.features.tokens import TokenChoice

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("is_backbone", [False, True])
@pytest.mark.filterwarnings("ignore:A linear probe")
def test_every_part_agrees_with_the_cpu(is_backbone):
    model, data = ca.digit_network(marked=True), ca.digits(marked=True)
    model, table = model[:2] if is_backbone else model, ca.digit_concepts(marked=True)
    rows = ca.extract(model, data, "stem", spaces="activations", device="cpu")["activations"]
    sae = ca.fit_sae(rows, n_atoms=16, k=2, steps=100, device="cpu")

    def measured(device):
        spaces = ["activations", "embedding"] + ["logits"] * (not is_backbone)
        request = Request("stem", spaces, TokenChoice())
        subject = open_subject(model, data, Concepts(table), request, device, None)
        usage = judge_usage(subject.job, subject.job.run(), subject.targets, {"sae": (sae, rows)})
        return [
            ca.reliance(model, data, table, "stem", target=7, device=device)[["effect", "through"]],
            ca.atom_contributions(model, data, sae, device=device)[["contribution", "ablation"]][
                :3
            ],
            usage.erasure.accuracy,
            usage.atoms["sae"].ablation[:2],
        ]

    for plain, found in zip(measured("cpu"), measured("cuda"), strict=True):
        assert np.allclose(plain, found, rtol=0.03, atol=0.03)
    assert not next(model.parameters()).is_cuda and not sae.atoms.is_cuda


def test_a_checkpoints_own_classifier_follows_its_trunk(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.Dinov2Config(image_size=8, patch_size=4, **sizes)
    model, x = transformers.Dinov2ForImageClassification(config).eval(), torch.randn(6, 3, 8, 8)
    model.save_pretrained(tmp_path)
    found = ca.extract(tmp_path, x, spaces=["gradients", "logits"], device="cuda")
    assert torch.allclose(found["logits"].tensor(), model(x).logits, atol=1e-2)

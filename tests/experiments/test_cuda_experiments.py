"""The experiments on a GPU, against the CPU."""

import numpy as np
import pytest
import timm
import torch

import centroid_affinity as ca

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_the_race_matches_the_cpu(tmp_path):
    subject = torch.nn.Flatten(), ca.digits(marked=True), ca.digit_concepts(marked=True)
    small = {"kinds": ["matryoshka", "nmf"], "n_atoms": [8], "ks": [2], "steps": 10, "draws": 3}
    small |= {"seeds": 1, "precision": "float32"}
    cpu, gpu = (
        ca.experiments.families(*subject, **small, device=device, cache=tmp_path / device)
        .table.set_index("kind")
        .sort_index()
        for device in ("cpu", "cuda")
    )
    for column in ("cone_correlation", "cone_correlation_rows"):
        assert np.allclose(cpu[column], gpu[column], atol=0.02)


def test_fine_tuning_matches_the_cpu():
    resnet, digits = timm.create_model("test_resnet", in_chans=1), ca.digits()
    x, y = digits["test"].tensors
    cpu, gpu = (
        (ca.experiments.fine_tune(resnet, digits, stages=4, device=device)(x).argmax(1) == y)
        .float()
        .mean()
        for device in ("cpu", "cuda")
    )
    assert cpu > 0.7 and abs(cpu - gpu) < 0.05

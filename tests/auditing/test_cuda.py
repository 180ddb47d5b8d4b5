"""The audit and the device check on a GPU. Each chapter's own CUDA tests lie beside this file."""

import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.cli import main
from centroid_affinity.cones import code_metrics

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_check_command():
    assert main(["check", "--small"]) == 0


@pytest.mark.parametrize("many", [4096, 8])
def test_cones_follow_their_input(many, monkeypatch):
    monkeypatch.setattr(code_metrics, "_MANY", many)
    x = torch.randn(600, 24, generator=torch.Generator().manual_seed(9))
    sae, other = (ca.null_dictionary(x, n_atoms=n, k=3, seed=n) for n in (48, 6))
    plain, found = ca.align(sae, other, x, device="cpu"), ca.align(sae, other, x.cuda())
    assert found.correlations.is_cuda and found.cone.coefficients.is_cuda
    assert found.to_dict() == pytest.approx(plain.to_dict(), rel=1e-2)
    nearest = ca.cone_project(sae, x[:9].cuda())
    assert torch.allclose(nearest.cpu(), ca.cone_project(sae, x[:9], device="cpu"), atol=1e-3)


def test_audit():
    subject = ca.digit_network(), ca.digits(), ca.digit_concepts()
    options = {"component": "mlp", "spaces": "centroids", "steps": 200}
    plain, found = (ca.audit(*subject, device=device, **options) for device in ("cpu", "cuda"))
    assert not next(subject[0].parameters()).is_cuda
    for metric in ("r2_held_out", "explained_variance", "coverage_patterns"):
        expected = plain["centroids"].trained[metric]
        assert found["centroids"].trained[metric] == pytest.approx(expected, abs=0.05)
    assert "data:image/webp" in ca.pages.audit_explorer(found).markup


def test_verdicts_on_rows_that_lie_on_the_gpu():
    x = torch.randn(400, 12, generator=torch.Generator().manual_seed(9))
    labels = (x[:, :3] > 0).float().masked_fill(x[:, 3:6] > 1, torch.nan)
    sae = ca.null_dictionary(x, "rows", n_atoms=24, k=3, device="cpu")
    for per_concept in (True, False):
        plain = ca.calibrate(sae, labels, x, per_concept=per_concept, device="cpu")
        found = ca.calibrate(sae, labels.cuda(), x.cuda(), per_concept=per_concept)
        for column in ("observed", "rows"):
            assert list(found[column]) == pytest.approx(list(plain[column]), abs=0.02)

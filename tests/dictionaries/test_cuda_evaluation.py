"""Evaluation, checkpoints and splicing on a GPU give the CPU's results."""

import copy

import pytest
import torch

import centroid_affinity as ca

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
X = torch.rand(500, 8, generator=torch.Generator().manual_seed(1))
LABELS = (X[:, 0] > X[:, 1]).long()


@pytest.mark.parametrize("kind", ["kmeans", "pca", "nmf", "archetypes"])
def test_classical_learners(kind):
    on_cpu, on_gpu = (ca.fit_dictionary(x, kind, n_atoms=4) for x in (X, X.cuda()))
    assert on_gpu.atoms.is_cuda
    torch.testing.assert_close(on_gpu(X.cuda()), on_cpu(X).cuda(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["topk", "jumprelu", "mp"])
def test_exports_and_evaluation(kind, tmp_path):
    sae = ca.fit_sae(X, kind, k=3, steps=30, device="cpu")
    moved = ca.load(ca.export_dictionary(copy.deepcopy(sae).cuda(), tmp_path)).cuda()
    wrapped = ca.as_dictionary(
        atoms=sae.atoms, encode=sae.encode, offset=sae.decode(torch.zeros(1, 16))[0]
    )
    expected = ca.probe_accuracy(X, LABELS, X, LABELS, dictionary=sae, device="cpu")
    explained = ca.evaluate(sae, X, device="cpu").explained_variance
    top = ca.top_examples(sae, X, 1, device="cpu").row
    for dictionary in (sae, moved, wrapped.cuda()):
        for x in (X, X.cuda()):
            torch.testing.assert_close(dictionary(x), sae(X).to(x.device), atol=1e-4, rtol=0)
            found = ca.evaluate(dictionary, x).explained_variance
            assert found == pytest.approx(explained, abs=1e-4)
            found = ca.probe_accuracy(x, LABELS, x, LABELS, dictionary=dictionary)
            assert found == pytest.approx(expected, abs=0.01)
            assert ca.top_examples(dictionary, x, 1).row.equals(top)
            assert len(ca.experiments.code_overlap(dictionary, x, [0], activations=x)) == 499
    assert sae.atoms.is_cpu


def test_splicing_and_the_dino_experiment():
    import timm

    vit = timm.create_model("test_vit", img_size=8, patch_size=4, in_chans=1, num_classes=10)
    data = ca.digits()
    for tokens in ("patches", "mean"):
        rows = ca.extract(vit, data, spaces="activations", tokens=tokens, device="cpu")[
            "activations"
        ]
        pca = ca.fit_dictionary(rows, "pca", n_atoms=4)
        on_cpu, on_gpu = (ca.spliced_accuracy(vit, data, pca, device=d) for d in ("cpu", "cuda"))
        assert on_gpu.agreement == pytest.approx(on_cpu.agreement, abs=0.02)
    result = ca.experiments.dino(
        vit, data, ks=[4], seeds=1, steps=20, timed_images=4, device="cuda"
    )
    assert result.to_frame().explained_variance.min() > 0 and not next(vit.parameters()).is_cuda

"""Every bottleneck gives on a GPU what it gives on the CPU."""

import pandas as pd
import pytest
import torch

import centroid_affinity as ca

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DRAW = torch.Generator().manual_seed(0)
MEANINGS, LABELS = torch.randn(4, 16, generator=DRAW), torch.arange(400) % 4
X, CONCEPTS = MEANINGS[LABELS] + torch.randn(400, 16, generator=DRAW), torch.eye(4)[LABELS]
WORDS = {
    "vectors": dict(zip("abcd", MEANINGS, strict=True)),
    "scores": pd.DataFrame(CONCEPTS.numpy()),
}


def check(fit, home, folder):
    x, on_cpu = X.to(home), fit(X, "cpu")
    cbm = fit(x, "cuda")
    assert cbm.atoms.device == cbm.explain(x).contributions.device == x.device
    assert (cbm.predict(x).cpu() == on_cpu.predict(X)).float().mean() > 0.97
    assert torch.allclose(ca.load(cbm.save(folder)).encode(X), cbm.encode(x).cpu(), atol=1e-3)
    return cbm.cuda()


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "options",
    [
        *({"kind": k} for k in ("joint", "sequential", "independent", "stochastic", "posthoc")),
        {"kind": "posthoc", "bank": "means", "residual": True},
        {"kind": "posthoc", "bank": MEANINGS},
    ],
)
def test_from_labels(options, home, tmp_path):
    cbm = check(lambda x, d: ca.fit_cbm(x, LABELS, CONCEPTS, device=d, **options), home, tmp_path)
    assert ca.evaluate_cbm(cbm, X.to(home), LABELS, CONCEPTS).auc > 0.9
    for order in ("random", "uncertainty"):
        curve = ca.intervention_curve(cbm, X.to(home), LABELS.to(home), CONCEPTS.to(home), order)
        assert curve.accuracy.iloc[-1] == 1


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("words", WORDS)
@pytest.mark.parametrize("kind", ["label_free", "splice", "clip_qda", "discover_then_name"])
def test_from_words(kind, words, home, tmp_path):
    options = {"sae": ca.fit_sae(X, steps=100, device="cpu")} if kind.startswith("disc") else {}
    words = WORDS[words]
    check(lambda x, d: ca.fit_word_cbm(x, LABELS, words, kind, device=d, **options), home, tmp_path)


def test_word_scores(tiny_clip, photos):
    tables = [ca.score_words(photos, ["snow", "ice"], tiny_clip, device=d) for d in ("cpu", "cuda")]
    assert (tables[0] - tables[1]).abs().max(axis=None) < 0.05

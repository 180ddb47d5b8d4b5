"""The verdicts, differences and sparse codes on a GPU are the CPU's."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.cones import alignment
from centroid_affinity.cones.calibration import measure
from centroid_affinity.cones.differences import jackknife
from centroid_affinity.cones.encoded import Labelled
from centroid_affinity.cones.found import ConceptTests
from centroid_affinity.core.rows import as_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
X = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
LABELS, DEVICES = (X[:, :2] > 0).float(), ("cpu", "cuda")
NULL = ca.null_dictionary(X, n_atoms=16, k=2, device="cpu", seed=1)


def patches(device):
    order = torch.arange(len(X))
    return replace(as_rows(X.to(device)), sample=order // 4, position=order % 4)


@pytest.mark.parametrize(("home", "device"), [("cpu", "cuda"), ("cuda", "cuda"), ("cuda", "cpu")])
def test_verdicts_by_row(home, device):
    on_cpu = ca.calibrate(NULL, LABELS, patches("cpu"), per_concept=True, device="cpu")
    moved = ca.calibrate(NULL, LABELS, patches(home), per_concept=True, device=device)
    pd.testing.assert_frame_equal(moved, on_cpu, atol=0.02)


def test_jackknife():
    changes = []
    for device in DEVICES:
        rows, labels = patches(device), LABELS.numpy()
        parts = [Labelled(rows[s], labels[s], np.zeros(50, int), True) for s in np.s_[:200, 200:]]
        tests = ConceptTests(*parts, ["a", "b"], torch.device(device), seed=0)
        changes.append(jackknife(tests, tests.choose(NULL)).changes[0])
    pd.testing.assert_frame_equal(*changes, atol=1e-4)


def test_sparse_pooling_and_quick_metrics(monkeypatch):
    on_cpu, on_gpu = (ca.pooled_codes(NULL, patches(d), sparse=True, device=d) for d in DEVICES)
    torch.testing.assert_close(on_gpu.to_dense().cpu(), on_cpu.to_dense())
    monkeypatch.setattr(alignment, "_MOST_REGRESSED", 4)
    references = [alignment.Reference(LABELS, X, [], 0, d, 0, quick=True) for d in DEVICES]
    with pytest.warns(ca.CentroidAffinityWarning, match="left out"):
        on_cpu, on_gpu = (measure(reference, NULL).scores for reference in references)
    assert on_gpu == pytest.approx(on_cpu, abs=1e-4, nan_ok=True)

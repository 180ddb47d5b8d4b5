"""Tables too long to hold give the results of short ones, without growing the process."""

import subprocess
import sys

import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.cones import code_metrics


@pytest.mark.parametrize(("room", "passes"), [(100_000, 1), (10_000, 3)])
def test_codes_kept_sparsely_or_made_again_give_the_same_scores(monkeypatch, room, passes):
    draw, seen = torch.Generator().manual_seed(0), []
    x, atoms = torch.randn(20_000, 6, generator=draw), torch.randn(24, 6, generator=draw)

    def encode(rows):
        seen.append(len(rows))
        return (rows @ atoms.T - 3).relu()

    sae = ca.as_dictionary(atoms=atoms, encode=encode)
    concepts = ca.null_dictionary(x, n_atoms=5, k=2)
    dense = ca.align(sae, concepts, x, device="cpu")
    monkeypatch.setattr(code_metrics, "_KEPT", room)
    seen.clear()
    found = ca.align(sae, concepts, x, device="cpu")
    assert found.to_dict() == pytest.approx(dense.to_dict(), abs=1e-6)
    assert round(sum(seen) / len(x)) == passes


PASS = """
import resource, torch
import centroid_affinity as ca
from centroid_affinity.core.rows import as_rows

x = torch.randn(1000, 768)
rows, sae = as_rows(x)[torch.arange(500_000) % 1000], ca.null_dictionary(x, n_atoms=8, k=4)
sae.encode(rows[:20_000])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
sae.encode(rows), sae.encode(rows, sparse=True)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it is Linux's allocator that leaves gaps")
def test_encoding_1500_mb_of_rows_does_not_hold_their_memory():
    assert float(subprocess.check_output([sys.executable, "-c", PASS])) < 400

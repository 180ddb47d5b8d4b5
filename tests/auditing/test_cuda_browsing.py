"""Examples, nearest atoms and names on a GPU equal those on the CPU."""

import pandas as pd
import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.auditing.atom_names import confirmed_names
from centroid_affinity.auditing.heat_maps import coded_heat
from centroid_affinity.core.dictionary import placed
from centroid_affinity.core.rows import as_rows
from centroid_affinity.dictionaries.examples import Codes, example_pool, nearest_atoms

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_gpu_shows_and_names_the_same():
    x = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))
    sae, rows = ca.fit_sae(x, n_atoms=12, k=3, steps=0, device="cpu"), as_rows(x)
    on_gpu, scores = placed(sae, "cuda"), pd.DataFrame(x.sigmoid().numpy()).add_prefix("word ")
    top = [
        example_pool(Codes(one, rows), 3).query("rank <= 3").row.tolist() for one in (sae, on_gpu)
    ]
    assert top[0] == top[1]
    assert nearest_atoms(on_gpu.atoms, 2)[1].equal(nearest_atoms(sae.atoms, 2)[1])
    names = confirmed_names(on_gpu, rows, scores)
    assert names.count() and names.equals(confirmed_names(sae, rows, scores))
    ((_, heat),) = coded_heat(Codes(on_gpu, rows), {5: torch.arange(12).numpy()})
    assert torch.allclose(heat[:, 0], sae.encode(x)[5], atol=1e-4)

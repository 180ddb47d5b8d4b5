import os
from pathlib import Path

import matplotlib
import pytest
import torch
from threadpoolctl import threadpool_limits

matplotlib.use("Agg")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)


@pytest.fixture(scope="session")
def data_folder():
    """The folder of real data sets. Tests that need pretrained weights ask for it too."""
    folder = os.environ.get("CENTROID_AFFINITY_DATA")
    if not folder:
        pytest.skip("needs real data or pretrained weights: set CENTROID_AFFINITY_DATA")
    assert Path(folder).is_dir(), f"CENTROID_AFFINITY_DATA names {folder}, which is not a folder"
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")

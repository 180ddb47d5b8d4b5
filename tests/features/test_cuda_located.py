"""Marks reach the same patches when the model runs on a GPU."""

import pandas as pd
import pytest
import torch

import centroid_affinity as ca

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_labels_by_patch_do_not_depend_on_the_device(tiny_vit, photos):
    rows = ca.extract(tiny_vit, photos, spaces="activations", tokens="patches", device="cpu")
    marks = pd.DataFrame({"image": rows.samples.path, "concept": "spot", "x": 16, "y": 4})
    labels = ca.locate(tiny_vit, photos, marks, rows["activations"], device="cuda")
    assert labels.spot.tolist() == [0, 1, 0, 0] * 48

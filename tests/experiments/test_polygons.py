"""The shapes, the scores of the polygon experiment, and its report."""

import json

import pytest
import torch
from matplotlib.path import Path
from safetensors.torch import load_file
from torch import nn

import centroid_affinity as ca
from centroid_affinity.experiments.polygon_experiment import NEAR, crowding


@pytest.mark.parametrize(("name", "sectors"), [("star", 3), ("bow_tie", 4), ("reuleaux", 3)])
def test_labels_agree_with_matplotlib(name, sectors):
    shape = ca.Polygon(name)
    points, labels = shape.sample(3000)
    assert (
        Path(shape.outline.numpy()).contains_points(points.numpy()) == (labels == 0).numpy()
    ).all()
    assert shape.sectors(points).unique().tolist() == list(range(sectors + 1))
    dense = shape.outline.lerp(shape.outline.roll(-1, 0), torch.linspace(0, 1, 200)[:, None, None])
    nearest = torch.cdist(points[:200].double(), dense.flatten(0, 1).double()).amin(1).float()
    torch.testing.assert_close(shape.distances(points[:200]).amin(1), nearest, rtol=0, atol=6e-3)


def test_crowding_of_a_line_across_the_bow_tie():
    model = nn.Sequential(nn.Linear(2, 1), nn.ReLU())
    model[0].weight.data, model[0].bias.data = torch.tensor([[0.0, 1.0]]), torch.zeros(1)
    # y = 0 crosses the two upright sides, and only grazes the waist.
    found = crowding(ca.partition(model), ca.Polygon("bow_tie"))
    assert found == pytest.approx(2 * 2 * NEAR / 4, abs=1e-3)


def test_training_is_repeatable_and_leaves_the_caller_alone():
    state = torch.get_rng_state()
    with torch.inference_mode():
        first = ca.polygon_network(width=8, steps=20, seed=3)
    second = ca.polygon_network(width=8, steps=20, seed=3)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"shapes": "bowtie"}, "bow_tie"), ({"activations": []}, "empty"), ({"depth": 1}, "depth")],
)
def test_bad_settings(options, message):
    with pytest.raises(ca.InputError, match=message):
        ca.experiments.polygons(**options)


def test_the_report_runs(tmp_path):
    sizes = {"width": 8, "depth": 2, "steps": 60, "resolution": 8, "n": 4, "dictionary_steps": 10}
    page = ca.run_report(
        "polygons", tmp_path, {"shapes": "bow_tie", "points": 100, "seeds": 1, **sizes}
    ).read_text("utf-8")
    assert page.count("<img") == 7 and "Bow tie with GELU" in page and "Raise steps" in page
    scores = json.loads((tmp_path / "metrics.json").read_text())["metrics"]["scores"]
    network = ca.polygon_network("bow_tie", width=8, depth=2, steps=0)
    network.load_state_dict(load_file(tmp_path / "bow_tie-relu.safetensors"))
    assert scores[0]["regions"] == len(ca.partition(network))

"""A store gains tables, a cache keeps each setting, and neither minds what the model is called."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import seeded
from centroid_affinity.data.sources import open_data
from centroid_affinity.features.extraction import Extraction, Request
from centroid_affinity.features.tokens import TokenChoice


@pytest.fixture
def given():
    with seeded(0):
        return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)), torch.randn(50, 3, 4)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*.*")}


def test_a_store_gains_spaces_and_components(given, tmp_path):
    options = {"tokens": "all", "batch_size": 3}
    first = ca.extract(*given, "0", spaces="activations", out=tmp_path, **options)
    assert ca.extract(*given, "0", spaces="inputs", out=tmp_path, **options).spaces == ["inputs"]
    ca.extract(*given, ["2", "0"], spaces=["inputs", "activations"], out=tmp_path, tokens="all")
    held = ca.load(tmp_path)
    fresh = ca.extract(*given, ["0", "2"], spaces=["activations", "inputs"], **options)
    for table in [(name, space) for name in "02" for space in fresh.spaces]:
        torch.testing.assert_close(held[table].tensor(), fresh[table].tensor())
        assert torch.equal(held[table].sample, fresh[table].sample)
    assert np.array_equal(first["activations"], held["0", "activations"])


def test_a_damaged_store_is_not_cut_down_to_the_request(given, tmp_path):
    ca.extract(*given, out=tmp_path)
    next(tmp_path.glob("shard*")).write_bytes(b"")
    with pytest.raises(ca.FormatError, match="overwrite=True"):
        ca.extract(*given, spaces="activations", out=tmp_path)
    assert ca.extract(*given, out=tmp_path).spaces == ["activations", "centroids"]


def test_a_cache_keeps_one_store_for_each_setting(given, tmp_path):
    def cached(tokens, x):
        request = Request("0", "activations", TokenChoice(tokens))
        return Extraction(given[0], x, request, "cpu").run(tmp_path)["activations"].tensor()

    settings = [(tokens, x) for tokens in ("mean", "all") for x in (given[1], given[1] + 1)]
    for setting in settings:
        cached(*setting)
    before = files_in(tmp_path)
    for tokens, x in settings:
        truth = given[0][0](x)
        truth = truth.mean(1) if tokens == "mean" else truth.flatten(0, 1)
        torch.testing.assert_close(cached(tokens, x), truth)
    assert files_in(tmp_path) == before and len([*tmp_path.rglob("features.json")]) == 4


def test_the_models_name_is_a_label_and_no_part_of_a_stores_identity(given, tmp_path):
    assert ca.extract(*given, out=tmp_path)["centroids"].source["model"] == "a 2-layer MLP"
    manifest = json.loads((tmp_path / "features.json").read_text())
    manifest["tables"] = [table | {"model": "Sequential"} for table in manifest["tables"]]
    (tmp_path / "features.json").write_text(json.dumps(manifest))
    before = files_in(tmp_path)
    ca.extract(*given, out=tmp_path)
    assert files_in(tmp_path) == before


def test_groups_reach_the_rows_of_data_with_no_classes(given, tmp_path):
    model, data = given[0], open_data(given[1])
    groups = [sample // 5 for sample in range(50)]
    data = replace(data, samples=replace(data.samples, groups=groups, copies_left_out=2))
    ca.extract(model, data, tokens="all", out=tmp_path)
    rows = ca.load(tmp_path)["centroids"]
    assert rows.group.tolist() == [group for group in groups for _ in range(3)]
    assert (rows.labels == -1).all() and ca.load(tmp_path).samples["group"].tolist() == groups

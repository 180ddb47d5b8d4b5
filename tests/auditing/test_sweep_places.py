"""Sweeps over texts, and over concepts by patch or token."""

import numpy as np
import pandas as pd
import torch
from torch import nn

import centroid_affinity as ca


def test_moving_the_marks_outdates_the_cells(tmp_path):
    draw = torch.Generator().manual_seed(0)
    x, y = torch.randint(16, (2, 160), generator=draw)
    pictures = 0.1 * torch.rand(160, 3, 16, 16, generator=draw)
    pictures[torch.arange(160), 0, y, x] = 1
    model, grid = nn.Sequential(nn.MaxPool2d(4)), {"component": "0", "k": 1, "steps": 50}

    def sweep(across):
        marks = pd.DataFrame({"image": range(160), "concept": "spot", "x": across, "y": y})
        options = {"nulls": "none", "tokens_per_sample": 12, "out": tmp_path}
        return ca.sweep(model, pictures, marks, grid=grid, **options)

    right, wrong = sweep(x), sweep((x + 8) % 16)
    assert right.encoded[0] == 1 and right.cone_correlation[0] > 0.9
    assert wrong.cone_correlation[0] < 0.4
    assert "held-out images, patch by patch" in ca.pages.sweep_summary(right).markup


def test_the_report_takes_a_file_of_texts_and_words(tiny_gpt, tmp_path):
    words = np.random.default_rng(0).choice(["cat", "dog", "red", "not", "the"], (200, 6))
    texts = pd.DataFrame({"text": [*map(" ".join, words)]})
    texts.to_json(tmp_path / "texts.jsonl", orient="records", lines=True)
    (tmp_path / "words.csv").write_text("word,concept\ncat,pet\ndog,pet\n")
    files = {"data": str(tmp_path / "texts.jsonl"), "concepts": str(tmp_path / "words.csv")}
    ca.run_report("sweep", tmp_path / "out", {"model": tiny_gpt, **files, "k": [2], "steps": [20]})
    table = pd.read_csv(tmp_path / "out/sweep.csv")
    assert table.encoded.tolist() == [1] and table.labels_by.tolist() == ["token"]
    assert "held-out texts, token by token" in (tmp_path / "out/sweep.html").read_text()

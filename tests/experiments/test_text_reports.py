"""The bottlenecks and cones reports on a file of texts."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import centroid_affinity as ca


@pytest.fixture(scope="module")
def texts():
    draw = np.random.default_rng(0)
    table = pd.DataFrame({"label": draw.choice(["cat", "dog"], 120)})
    table["text"] = [
        " ".join([*draw.choice(["red", "not", "a", "the"], 6), "<b>", pet]) for pet in table.label
    ]
    table = table.drop_duplicates("text")
    return table.assign(
        says_red=table.text.str.contains("red") * 1, purrs=(table.label == "cat") * 1
    )


def prose(page):
    """The words that a reader sees, above the list of parameters."""
    body = page.split("<body")[1].split("How this was made")[0]
    return re.sub(r"<(style|script).*?</\1>|<[^>]*>", " ", body, flags=re.DOTALL)


def test_bottlenecks_on_a_csv_of_texts(tiny_gpt, texts, tmp_path):
    texts.to_csv(path := tmp_path / "texts.csv", index=False)
    given = {"model": tiny_gpt, "data": path, "concepts": path, "steps": 50}
    page = ca.run_report("bottlenecks", tmp_path / "out", given).read_text("utf-8")
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())["metrics"]
    assert metrics["setting"]["concepts"] == 2 and metrics["probe_accuracy"] > 0.9
    assert "Texts" in prose(page) and "image" not in prose(page).lower()
    assert len(re.findall("&lt;b&gt; (?:cat|dog)", page)) == 10


def test_cones_on_json_lines_of_texts(tiny_gpt, texts, tmp_path):
    texts.to_json(path := tmp_path / "texts.jsonl", orient="records", lines=True)
    small = {"kinds": "topk", "sparsities": "0.1", "expansions": "1", "steps": 10, "seeds": 1}
    given = {"models": tiny_gpt, "data": path, "concepts": path, **small}
    page = ca.run_report("cones", tmp_path / "out", given).read_text("utf-8")
    assert pd.read_csv(tmp_path / "out" / "cones.csv").error.isna().all()
    assert "Texts" in prose(page) and "image" not in prose(page).lower()

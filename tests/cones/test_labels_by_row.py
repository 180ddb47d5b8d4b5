"""Both verdicts for concepts of a patch or a token, on fresh data whose truth is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom, kstest

import centroid_affinity as ca
from centroid_affinity.cones import by_row
from centroid_affinity.cones.encoded import Labelled
from centroid_affinity.cones.found import ConceptTests
from centroid_affinity.core.rows import Samples, as_rows

N, WIDTH = 120, 16


class World:
    """Samples whose rows know their class, position and length, and hold a smooth pattern."""

    def __init__(self, seed, kind):
        self.draw = draw = np.random.default_rng(seed)
        lengths = draw.integers(12, 18, N) if kind == "texts" else np.full(N, 24)
        self.sample = np.arange(N).repeat(lengths)
        self.position = np.concatenate([np.arange(n) for n in lengths])
        if kind == "some patches":
            kept = np.concatenate([24 * n + draw.permutation(24)[:12] for n in range(N)])
            self.sample, self.position = self.sample[kept], self.position[kept]
        self.classes, self.length = draw.integers(3, size=N), lengths[self.sample]
        self.relative, own = self.position / self.length, self.classes[self.sample]
        self.x = 2 * self.blobs(WIDTH) + 0.2 * draw.normal(size=(len(own), WIDTH))
        self.x += draw.normal(size=(3, 24, WIDTH))[own, self.position]
        self.x += 5 * self.relative[:, None] * draw.normal(size=WIDTH)

    def blobs(self, m, reach=1):
        centres = self.draw.uniform(0, reach, (N, m))[self.sample]
        return np.exp(-np.square((self.relative[:, None] - centres) / 0.15))

    def coins(self, odds):
        return self.draw.random((len(self.x), 20)) < odds

    def rows(self, groups=None):
        splits = ["train", "test"] * (N // 2)
        table = Samples([*map(str, range(N))], self.classes.tolist(), splits, [*"abc"], groups)
        sample, position = torch.tensor(self.sample), torch.tensor(self.position)
        return replace(as_rows(self.x), sample=sample, position=position, _samples=table)

    def encoded(self, labels, groups=None):
        rows, labels = self.rows(groups), np.asarray(labels, float)
        masks = [self.sample % 2 == i for i in (0, 1)]
        parts = [
            Labelled(rows[mask], labels[mask], self.classes[i::2], by_row=True)
            for i, mask in enumerate(masks)
        ]
        names = [f"c{n}" for n in range(labels.shape[1])]
        return ConceptTests(*parts, names, torch.device("cpu"), seed=0).encoded


IMPOSTORS = {
    "smooth blobs": lambda w: w.blobs(20) > 0.5,
    "blobs near the start": lambda w: w.blobs(20, reach=0.3) > 0.5,
    "likelier near the end": lambda w: w.coins(w.relative[:, None] ** 2),
    "odds by class and position": lambda w: w.coins(
        w.draw.random((3, 24, 20))[w.classes[w.sample], w.position]
    ),
}


@pytest.mark.parametrize("impostor", IMPOSTORS)
@pytest.mark.parametrize("kind", ["images", "texts", "some patches"])
def test_impostors_by_row_are_not_encoded(kind, impostor):
    worlds = [World(seed, kind) for seed in range(10)]
    tables = [world.encoded(IMPOSTORS[impostor](world)) for world in worlds]
    every = pd.concat(tables)
    assert every.encoded.notna().mean() > 0.9
    assert sum(table.encoded.any() for table in tables) <= binom.ppf(0.999, len(tables), 0.05)
    assert kstest(every.encoded_p, "uniform").pvalue > 0.001


@pytest.mark.parametrize("kind", ["images", "texts", "some patches"])
def test_position_class_and_length_alone_get_no_verdict(kind):
    w = World(0, kind)
    own = w.classes[w.sample]
    labels = [w.position < 3, w.position == w.length - 1, w.relative > 0.5, w.position < 4 * own]
    table = w.encoded(np.column_stack([*labels, own == 0]))
    assert table.encoded.isna().all() and table.reason[:4].str.contains("position").all()


@pytest.mark.parametrize("most_rows", [50_000, 400])
@pytest.mark.parametrize("kind", ["images", "texts", "some patches"])
def test_planted_concepts_by_row_are_encoded(kind, most_rows, monkeypatch):
    monkeypatch.setattr(by_row, "MOST_ROWS", most_rows)
    w = World(1, kind)
    planted = (w.blobs(4) > 0.5).astype(float)
    w.x[:, :4] += 3 * planted
    planted[w.sample % 7 == 0, 0] = np.nan
    table = w.encoded(np.hstack([planted, w.blobs(8) > 0.5]))
    assert table.encoded[:4].tolist() == [True] * 4 and table.encoded[4:].sum() <= 1


def test_copies_of_an_image_are_one_piece_of_evidence():
    """Six images, each with ten copies in its split, are too few for any verdict."""
    w = World(0, "images")
    original = np.arange(N) % 12
    source = 24 * original[w.sample] + w.position
    labels = w.blobs(1)[source] > 0.5
    w.x, w.classes = w.x[source] + 3 * labels, 0 * w.classes
    assert w.encoded(labels).encoded.tolist() == [True]  # the control
    assert w.encoded(labels, original.tolist()).encoded.isna().all()


def test_calibrate_judges_single_rows_and_whole_samples_in_one_table():
    w = World(2, "images")
    spots = w.draw.random((N, 24, 3)).argsort(1).reshape(-1, 3) < 4  # each image has four of each
    mark = (w.draw.random(N) < 0.5)[w.sample]
    w.x[:, :4] += 5 * np.column_stack([spots, mark])
    labels, rows = np.column_stack([spots, mark, w.blobs(1) > 0.5]), w.rows()
    atoms, level = torch.eye(WIDTH)[[0, 1, *range(4, WIDTH)]], torch.tensor(w.x).float().mean(0)
    dictionary = ca.as_dictionary(atoms=atoms, encode=lambda x: ((x - level) @ atoms.T + 3).relu())
    table = ca.calibrate(dictionary, labels, rows, per_concept=True)
    assert table.encoded.tolist() == [True] * 4 + [False]
    assert table.found.tolist() == [True, True, False, False, False]
    assert table.shuffled.str.contains("position").tolist() == [True, True, True, False, True]

    held_out = w.sample % 2 == 1
    pair = pd.DataFrame({"code": dictionary.encode(rows)[:, 0].numpy(), "label": 1.0 * spots[:, 0]})
    strata = [w.classes[w.sample][held_out], w.position[held_out]]
    within = pair[held_out] - pair[held_out].groupby(strata).transform("mean")
    assert table.correlation.iloc[0] == pytest.approx(within.corr().iloc[0, 1], abs=1e-5)


@pytest.mark.parametrize("null", ["isotropic", "covariance", "rows"])
def test_untrained_dictionaries_find_nothing_by_row(null):
    tables = []
    for seed in range(4):
        w = World(seed, "images")
        labels = w.blobs(12) > 0.5
        w.x[:, :12] += 3 * labels
        untrained = ca.null_dictionary(
            w.rows().split("train"), null, n_atoms=32, k=3, seed=9 + seed
        )
        tables.append(ca.calibrate(untrained, labels, w.rows(), per_concept=True))
    every = pd.concat(tables)
    assert every.encoded.all() and every.found.sum() <= 1
    assert (every[f"{null}_p"] <= 0.05).sum() <= binom.ppf(0.999, len(every), 0.05)

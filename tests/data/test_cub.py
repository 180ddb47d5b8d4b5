"""CUB's attributes and download, on a made-up archive with the official one's quirks."""

import dataclasses
import functools
import hashlib
import http.server
import io
import shutil
import tarfile
import threading

import numpy as np
import pandas as pd
import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.core.rows import as_rows
from centroid_affinity.data import cub as cub_download
from centroid_affinity.data.cub import cub_samples

BY_IMAGE = "CUB_200_2011/attributes/image_attribute_labels.txt"
CLASSES, NAMES = [f"00{n + 1}.Bird" for n in range(4)], [f"part::{n}" for n in range(9)]
LABELS, IS_TRAIN = np.arange(40) % 4, np.arange(40) < 24
PATHS = [f"{CLASSES[label]}/{n}.jpg" for n, label in enumerate(LABELS)]
CERTAINTY = np.random.default_rng(0).integers(1, 5, (40, 9))
PRESENT = np.random.default_rng(1).integers(2, size=(40, 9)) * (CERTAINTY > 1)


def numbered(values):
    return "".join(f"{n + 1} {value}\n" for n, value in enumerate(values))


FILES = {
    "attributes.txt": numbered(NAMES),
    "CUB_200_2011/images/.keep": "",
    "CUB_200_2011/images.txt": numbered(PATHS),
    "CUB_200_2011/classes.txt": numbered(CLASSES),
    "CUB_200_2011/image_class_labels.txt": numbered(LABELS + 1),
    "CUB_200_2011/train_test_split.txt": numbered(IS_TRAIN.astype(int)),
    BY_IMAGE: "".join(
        f"{i + 1} {a + 1} {PRESENT[i, a]} {CERTAINTY[i, a]} {'0  ' * (i in (0, 7))}1.509\n"
        for i, a in np.ndindex(40, 9)
    ),
}


@pytest.fixture
def cub(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def counted_by_hand(min_certainty=2, threshold=0.5, min_classes=1):
    table = {}
    for attribute, name in enumerate(NAMES):
        column = []
        for label in range(4):
            voters = IS_TRAIN & (label == LABELS) & (CERTAINTY[:, attribute] >= min_certainty)
            votes = PRESENT[voters, attribute]
            column.append(float(votes.sum() >= threshold * len(votes)) if len(votes) else np.nan)
        if column.count(1) >= min_classes:
            table[name] = column
    return pd.DataFrame(table, pd.Index(CLASSES, name="class"))


@pytest.mark.parametrize(
    "rules",
    [{}, {"min_certainty": 1}, {"min_certainty": 4}, {"threshold": 0.75}, {"min_classes": 3}],
)
def test_the_vote(cub, rules):
    expected = counted_by_hand(**rules)
    assert not rules or not expected.equals(counted_by_hand())
    pd.testing.assert_frame_equal(ca.cub_concepts(cub, **rules), expected)

    samples = cub_samples(cub / "CUB_200_2011")
    rows = dataclasses.replace(as_rows(torch.zeros(40, 1)), _samples=samples)
    confidences = pd.DataFrame(0.1 + 0.2 * PRESENT, PATHS, NAMES)
    certainty = pd.DataFrame(CERTAINTY, PATHS, NAMES).iloc[::-1, ::-1]
    options = {"present_at": 0.2, "certainty": certainty, "min_certainty": 2, **rules}
    pd.testing.assert_frame_equal(ca.vote_concepts(rows, confidences, **options), expected)


def test_answers_by_image(cub):
    table = ca.cub_concepts(cub / "CUB_200_2011", level="image", min_certainty=3, min_classes=0)
    assert table.index.tolist() == PATHS and table.columns.tolist() == NAMES
    np.testing.assert_array_equal(table, np.where(CERTAINTY >= 3, PRESENT, np.nan))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: text.index("40 1 ")], "image 40 has no line"),
        (lambda text: text + "40 9", "should hold an image"),
        (lambda text: text + text, "duplicate"),
        (lambda text: "1 0 1 3 2.0\n" + text, "line 1 has a value out of range"),
        (lambda text: "", "should hold an image"),
    ],
)
def test_a_damaged_file_is_named(cub, damage, message):
    (cub / BY_IMAGE).write_text(damage(FILES[BY_IMAGE]))
    with pytest.raises(ca.InputError, match=f"image_attribute_labels.txt.*{message}"):
        ca.cub_concepts(cub)


def test_without_the_answers_by_image(cub):
    (cub / BY_IMAGE).unlink()
    shares = np.linspace(0, 100, 36).reshape(4, 9)
    np.savetxt(cub / "CUB_200_2011/attributes/class_attribute_labels_continuous.txt", shares)
    np.testing.assert_array_equal(ca.read_concepts(cub), shares >= 50)
    for rules in ({"level": "image"}, {"min_certainty": 3}):
        with pytest.raises(ca.NotFoundError, match=r"image_attribute_labels\.txt is missing"):
            ca.cub_concepts(cub, **rules)


@pytest.mark.parametrize(
    "rules", [{"level": "images"}, {"min_certainty": 5}, {"threshold": 50}, {"min_classes": 5}]
)
def test_bad_rules(cub, rules):
    with pytest.raises(ca.InputError, match=next(iter(rules))):
        ca.cub_concepts(cub, **rules)


def test_the_real_class_table(data_folder):
    table = ca.read_concepts(data_folder / "CUB_200_2011")
    assert table.shape == (44, 106)
    assert table.loc["029.American_Crow", "has_primary_color::black"] == 1
    assert table.loc["017.Cardinal", "has_primary_color::black"] == 0


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """A function that makes some files the official archive, on a server of our own."""
    site = tmp_path / "site"
    site.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(cub_download, "_URL", f"http://127.0.0.1:{server.server_port}/cub.tgz")

        def publish(files):
            with tarfile.open(site / "cub.tgz", "w:gz") as archive:
                for name, text in files.items():
                    member = tarfile.TarInfo(name)
                    member.size = len(text)
                    archive.addfile(member, io.BytesIO(text.encode()))
            checksum = hashlib.md5((site / "cub.tgz").read_bytes()).hexdigest()
            monkeypatch.setattr(cub_download, "_MD5", checksum)
            return site / "cub.tgz"

        yield publish
        server.shutdown()


def test_downloads_once(publish, tmp_path):
    archive = publish(FILES)
    root = ca.download_cub(tmp_path / "data")
    assert [*(tmp_path / "data").iterdir()] == [root]
    pd.testing.assert_frame_equal(ca.cub_concepts(root), counted_by_hand())
    archive.unlink()
    assert ca.download_cub(tmp_path / "data") == ca.download_cub(root) == root


def test_a_failed_download_can_be_made_good_by_hand(publish, tmp_path):
    moved = shutil.move(publish(FILES), tmp_path / "CUB_200_2011.tgz")
    with pytest.raises(ca.NotFoundError, match=r"404.*as CUB_200_2011\.tgz"):
        ca.download_cub(tmp_path / "data")
    assert ca.download_cub(tmp_path) == tmp_path / "CUB_200_2011" and moved.exists()


def test_a_changed_archive_leaves_nothing(publish, tmp_path):
    archive = publish(FILES)
    archive.write_bytes(archive.read_bytes()[:-9])
    with pytest.raises(ca.FormatError, match="checksum"):
        ca.download_cub(tmp_path / "data")
    assert not [*(tmp_path / "data").iterdir()]


def test_no_member_lands_outside_the_scratch_folder(publish, tmp_path):
    publish({**FILES, "../outside.txt": "text"})
    with pytest.raises(ca.FormatError, match="outside the destination"):
        ca.download_cub(tmp_path / "data")
    assert not [*(tmp_path / "data").iterdir()]

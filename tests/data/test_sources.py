"""Folders, manifests and datasets give the right samples, classes and splits."""

import shutil
import struct
import zlib

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import centroid_affinity as ca
from centroid_affinity.core.files import fingerprint
from centroid_affinity.data.sources import open_data

pytestmark = pytest.mark.filterwarnings("error::centroid_affinity.CentroidAffinityWarning")


def table_of(data, seed=0):
    return open_data(data, seed).samples.to_frame().set_index("path")


# Folders


@pytest.mark.parametrize(
    ("layout", "train", "test"),
    [
        ("{s}/{c}", "training_set", "test_set"),
        ("{s}/{c}", "Train Images", "testset"),
        ("{s}/{c}", "train2017", "test2017"),
        ("{c}/{s}", "train", "test"),
        ("{s}/{s}/{c}", "seg_train", "seg_test"),
        ("pets/images/{s}/{c}/deep", "train", "test"),
        ("{s}/images/{c}", "train", "test"),
    ],
)
def test_split_folders_are_never_classes(save_images, layout, train, test):
    sides = {train: "train", test: "test"}
    expected = {
        f"{layout.format(s=s, c=c)}/1.png": [c, side]
        for s, side in sides.items()
        for c in ("ox", "train car")
    }
    found = table_of(save_images(*expected))[["class", "split"]]
    assert found.T.to_dict("list") == expected


@pytest.mark.parametrize("layout", ["{}", "{}/images", "images/{}"])
def test_splits_with_no_classes(save_images, layout):
    samples = open_data(
        save_images(*(layout.format(s) + "/1.png" for s in ("train", "valid")))
    ).samples
    assert (samples.classes, samples.labels, samples.splits) == ([], [-1, -1], ["train", "val"])


@pytest.mark.parametrize(
    "classes", [["bus", "train"], ["bullet_train", "test_tube"], ["0"], ["1" * 40 + "x", "2"]]
)
@pytest.mark.parametrize("split", ["", "train/"])
def test_classes_are_never_splits(save_images, classes, split):
    folder = save_images(*(f"{split}{name}/1.png" for name in classes))
    assert open_data(folder).samples.classes == classes


@pytest.mark.parametrize("splits", [["val", "test"], ["val"]])
def test_a_split_is_drawn_where_there_is_no_training_folder(save_images, splits):
    table = table_of(
        save_images(*(f"{s}/{c}/{n}.png" for s in splits for c in "ab" for n in "0123"))
    )
    assert set(table["class"]) == {"a", "b"} and (table.split == "test").mean() == 0.25


def test_spellings_are_one_class_across_splits(save_images):
    train, test = ["Cat", "caf\u00e9", "polar_bear"], ["cat", "cafe\u0301", "Polar Bear"]
    folder = save_images(*(f"train/{c}/1.png" for c in train), *(f"test/{c}/1.png" for c in test))
    table = table_of(folder)
    assert [table["class"][f"test/{c}/1.png"] for c in test] == train and table.label.max() == 2


def test_case_can_be_the_meaning():
    assert open_data((torch.eye(2), ["a", "A"])).samples.classes == ["A", "a"]
    with pytest.warns(ca.CentroidAffinityWarning, match="spelled alike"):
        assert open_data((torch.eye(2), ["turkey", "Turkey"])).samples.labels == [1, 0]


def test_datasets_that_number_their_classes_differently_are_matched_by_name(save_images):
    names = ["train/ant", "train/bee", "train/cat", "test/Cat", "test/bee", "test/dog"]
    root = save_images(*(f"{name}/1.png" for name in names))
    table = table_of({split: ImageFolder(root / split) for split in ("train", "test")})
    assert table["class"].to_dict() == {f"{n}/1.png": n.split("/")[1].lower() for n in names}


@pytest.mark.parametrize(
    ("labels", "classes", "numbered"),
    [
        ([500, 1, 20000], ["1", "500", "20000"], [500, 1, 20000]),
        ([10**12, 7, 7], ["7", "1000000000000"], [1, 0, 0]),
        ([1, -1, 1], ["-1", "1"], [1, 0, 1]),
        ([1, -1, 0], ["0", "1"], [1, -1, 0]),
        ([1.0, np.nan, 0.0], ["0", "1"], [1, -1, 0]),
    ],
)
def test_the_classes_are_the_numbers_that_occur(labels, classes, numbered):
    for data in [(torch.eye(3), labels), pd.DataFrame({"text": [*"abc"], "label": labels})]:
        samples = open_data(data).samples
        assert (samples.classes, samples.labels) == (classes, numbered)


def test_nothing_is_skipped_in_silence(save_images):
    folder = save_images("a/1.png", "a/no extension", "a/2.dat", "a/.hidden.png", "a/._1.png")
    PIL.Image.new("RGB", (4, 4)).save(folder / "a/3.pcx")
    (folder / "a/scan.dcm").write_bytes(b"\0" * 200)
    (folder / "a/labels.csv").write_text("not an image")
    with pytest.warns(
        ca.CentroidAffinityWarning, match="left out: 'a/.hidden.png', 'a/scan.dcm'.$"
    ):
        assert open_data(folder).samples.paths == [
            "a/1.png",
            "a/2.dat",
            "a/3.pcx",
            "a/no extension",
        ]
    (folder / "b").symlink_to(folder / "unmounted")
    with pytest.raises(ca.InputError, match="b is a broken link"):
        open_data(folder)


# Deep images


def colour_png(values):
    """A 16-bit RGB file, which Pillow cannot write. Each line has the filter "Sub"."""

    def chunk(kind, content):
        body = kind + content
        return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))

    height, width, _ = values.shape
    raw = values.astype(">u2").view(np.uint8).reshape(height, -1)
    lines = np.hstack([np.ones((height, 1), np.uint8), raw[:, :6], raw[:, 6:] - raw[:, :-6]])
    header = struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines.tobytes()))
    return b"\x89PNG\r\n\x1a\n" + chunks + chunk(b"IEND", b"")


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_images_share_one_white_level(tmp_path, bits):
    light = np.random.default_rng(0).random((4, 5, 3))
    grey = light[..., :1].repeat(3, 2)
    deep = np.round(light * (2**bits - 1)).astype(np.uint16)
    scans = [PIL.Image.fromarray(deep[..., 0] // dim) for dim in (1, 8)]
    for number, scan in enumerate(scans):
        scan.save(tmp_path / f"{number}.png")
    (tmp_path / "2.png").write_bytes(colour_png(deep))
    for data in (open_data(tmp_path), open_data(scans)):
        for sample, expected in enumerate([grey, grey / 8, light][: len(data.samples)]):
            assert np.abs(np.asarray(data.load(sample)) - 255 * expected).max() < 1


# Splits


@pytest.mark.parametrize("seed", range(3))
def test_copies_stay_on_one_side(save_images, seed):
    folder = save_images(*(f"{c}/{n}.png" for c in "ab" for n in range(8)))
    for path in list(folder.glob("*/*.png")):
        with PIL.Image.open(path) as image:
            image.save(path.with_name(f"copy of {path.stem}.bmp"))
    table = table_of(folder, seed)
    twins = table.groupby(table.index.str.replace(r"copy of |\..*", "", regex=True))
    assert (twins.split.nunique() == 1).all() and (twins.group.nunique() == 1).all()
    assert table.group.nunique() == 16 and (table.split == "test").mean() == 0.25


def test_copies_of_training_images_leave_a_given_test_split(save_images):
    folder = save_images("train/a/1.png", "train/a/2.png", "test/a/3.png")
    shutil.copy(folder / "train/a/1.png", folder / "test/a/0.png")
    x = torch.eye(3)
    for data, kept in [(folder, "test/a/3.png"), ({"train": x[:2], "test": x[[0, 2]]}, "test/1")]:
        with pytest.warns(ca.CentroidAffinityWarning, match="1 held-out samples are copies"):
            opened = open_data(data)
        samples = opened.samples
        assert [p for p, s in zip(samples.paths, samples.splits, strict=True) if s == "test"] == [
            kept
        ]
        assert samples.copies_left_out == 1 and samples.groups is None
    assert opened.load(2).equal(x[2])


def test_adding_an_image_moves_at_most_one_other(save_images):
    folder = save_images(*(f"{c}/{n}.png" for c in "ab" for n in range(24)))
    before = table_of(folder).split
    for n in range(6):
        after = table_of(save_images(f"a/0 new {n}.png")).split
        assert (after[before.index] != before).sum() <= 1
        before = after
    assert table_of(ImageFolder(folder)).split.equals(after)
    assert (table_of(folder, seed=1).split != after).sum() > 6


def test_inserting_a_tensor_moves_at_most_one_other():
    x = torch.randn(97, 4, generator=torch.Generator().manual_seed(0))
    assert (table_of(x[1:]).split.to_numpy() != table_of(x).split.to_numpy()[1:]).sum() <= 1


def test_random_augmentation_does_not_redraw_the_split():
    class Augmented(list):
        def __getitem__(self, index):
            return np.random.default_rng().normal(size=3)

    assert table_of(Augmented(range(40))).equals(table_of(Augmented(range(40))))


def test_the_digits_keep_their_split():
    samples = open_data(ca.digits()).samples
    assert (len(samples), samples.copies_left_out, samples.groups) == (1797, 0, None)
    assert fingerprint(ca.digits()["test"].tensors[0]) == "bc92b67420f44cf073379fe83b5022d3"


# Manifests


@pytest.fixture
def scans(save_images):
    paths = [f"scans/{n}.png" for n in range(32)]
    save_images(*paths)
    groups = [f"patient {n // 4}" for n in range(32)]
    return pd.DataFrame({"path": paths, "label": ["ill", "well"] * 16, "group": groups})


@pytest.mark.parametrize("form", ["csv", "xlsx", "jsonl", "frame"])
def test_a_manifest_gives_samples_labels_and_groups(tmp_path, scans, form):
    scans.loc[3, "label"] = None
    scans.rename(columns={"path": "file_name"}).to_csv(tmp_path / "m.csv")
    scans.rename(columns=str.title).to_excel(tmp_path / "m.xlsx", index=False)
    scans.to_json(tmp_path / "m.jsonl", orient="records", lines=True)
    frame = scans.assign(path=[tmp_path / path for path in scans.path])
    data = frame if form == "frame" else tmp_path / f"m.{form}"
    rows = ca.extract(nn.Flatten(), data, spaces="activations", transform=to_tensor)["activations"]
    expected = [to_tensor(PIL.Image.open(path)).flatten() for path in frame.path]
    assert rows.tensor().equal(torch.stack(expected)) and rows.classes == ["ill", "well"]
    assert rows.labels.tolist() == [-1 if n == 3 else n % 2 for n in range(32)]
    assert rows.group.tolist() == [n // 4 for n in range(32)]
    train, test = (set(rows.split(name).group.tolist()) for name in ("train", "test"))
    assert test and not train & test
    assert not any(str(tmp_path) in path for path in rows.sample_table.paths)


def test_a_manifests_split_is_kept(tmp_path, monkeypatch, scans):
    monkeypatch.chdir(tmp_path)
    expected = ["train"] * 24 + ["val"] * 8
    assert (
        open_data(scans.assign(split=["Training"] * 24 + ["valid"] * 8)).samples.splits == expected
    )
    assert open_data({"train": scans[:24], "val": scans[24:]}).samples.splits == expected
    with pytest.warns(ca.CentroidAffinityWarning, match="'patient 5' on both sides"):
        open_data(scans.assign(split=["train"] * 23 + ["test"] * 9))


def test_a_manifests_cells_may_be_spelled_in_several_ways(tmp_path):
    (tmp_path / "m.csv").write_text("text,label,group\nfog,1.0e+01,Ward A\nsun,2,ward_a\nice,10,B")
    samples = open_data(tmp_path / "m.csv").samples
    assert (samples.classes, samples.labels, samples.groups) == (
        ["2", "10"],
        [10, 2, 10],
        [0, 0, 1],
    )


def test_a_manifest_of_texts(tmp_path):
    texts = ['Well, "no".', "one\ntwo", "NA", "long " * 40 + "a", "long " * 40 + "b"]
    for extra in ({}, {"label": [*"aabbb"]}):
        pd.DataFrame({"text": texts, **extra}).to_csv(tmp_path / "m.csv", index=False)
        data = open_data(tmp_path / "m.csv")
        assert [data.load(n) for n in range(5)] == texts and len(set(data.samples.paths)) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"path": "gone.png"}, "row 2: there is no file .*gone.png"),
        ({"path": ""}, "row 2: the path is missing"),
        ({"path": "scans/0.png"}, "the labels 'ill' and 'well'"),
        ({"split": [0, 1] * 16}, "row 2: the split is '0'"),
        ({"split": ["train", ""] * 16}, "row 3: the split is ''"),
        ({"label": 0.5}, "whole number or one class name"),
        ({"label": "#REF!"}, "spreadsheet's error"),
    ],
)
def test_a_bad_manifest_names_the_cause(tmp_path, scans, change, message):
    scans.assign(**change).to_csv(tmp_path / "m.csv", index=False)
    with pytest.raises(ca.CentroidAffinityError, match=message):
        open_data(tmp_path / "m.csv")


@pytest.mark.parametrize(
    ("header", "train", "test"),
    [
        *((h, "train", "test") for h in ("partition", "Set", "subset", "data_split", "side")),
        ("Usage", "Training", "Testing"),
        ("is_train", 1, 0),
        ("is_test", False, True),
    ],
)
def test_a_split_is_kept_under_any_header(tmp_path, scans, header, train, test):
    scans.drop(columns="group").assign(**{header: [test] * 5 + [train] * 27}).to_csv(
        tmp_path / "m.csv"
    )
    assert open_data(tmp_path / "m.csv").samples.splits == ["test"] * 5 + ["train"] * 27


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"partition": [0, 2]}, "every row of 'partition'"),
        ({"subset": [1, 2]}, "every row of 'subset'"),
        ({"fold": [1, 2]}, "every row of 'fold'"),
        ({"Usage": ["Training", "PublicTest"]}, "the split is 'PublicTest'"),
        ({"a": ["train", "test"], "b": ["test", "train"]}, "different splits in 'a', 'b'"),
    ],
)
def test_an_unclear_split_is_never_drawn_again(columns, message):
    with pytest.raises(ca.InputError, match=message):
        open_data(pd.DataFrame({"text": ["fog", "sun"], **columns}))


def test_concepts_are_neither_splits_nor_groups():
    plain = pd.DataFrame({"text": [f"word {n}" for n in range(16)], "label": [0, 1] * 8})
    concepts = {
        "usage": ["casual", "formal"],
        "mode": ["train", "bus"],
        "fold": [0, 1],
        "person": [0, 1],
        "animal": ["cat", "dog"],
        "age group": [20, 30],
    }
    full = plain.assign(**{k: np.repeat(v, 8) for k, v in concepts.items()}, subject_id=plain.label)
    assert open_data(full).samples == open_data(plain).samples


@pytest.mark.parametrize("header", ["patient_id", "PatientID", "Patient", "subject", "video no"])
def test_a_group_is_known_under_other_headers(tmp_path, scans, header):
    scans.to_csv(tmp_path / "plain.csv")
    scans.rename(columns={"group": header}).assign(clip_id=range(32)).to_csv(tmp_path / "m.csv")
    found = open_data(tmp_path / "m.csv").samples
    assert found.groups == [n // 4 for n in range(32)]
    assert found == open_data(tmp_path / "plain.csv").samples


def test_another_id_that_repeats_is_named(tmp_path, scans):
    scans.rename(columns={"group": "kiln_id"}).to_csv(tmp_path / "m.csv")
    with pytest.warns(ca.CentroidAffinityWarning, match="'kiln_id'.*call that column 'group'"):
        open_data(tmp_path / "m.csv")


def test_records_give_splits_and_groups_as_manifests_do():
    records = [{"image": x, "patient_id": n // 2} for n, x in enumerate(torch.eye(8))]
    assert open_data(records).samples.groups == [n // 2 for n in range(8)]
    sides = ["test"] * 4 + ["train"] * 4
    given = [record | {"partition": side} for record, side in zip(records, sides, strict=True)]
    assert open_data(given).samples.splits == sides


@pytest.mark.filterwarnings("ignore::centroid_affinity.CentroidAffinityWarning")
def test_labels_with_gaps_keep_their_names_in_audits_and_plots():
    y = torch.tensor([1, 500, 20000]).repeat(20)
    x = torch.eye(3).repeat(20, 2) + 0.05 * torch.randn(60, 6, generator=torch.manual_seed(0))
    model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 3))
    features = ca.extract(model, (x, y), "1", spaces="activations")
    legend = ca.plots.cloud(features["activations"]).get_legend().get_texts()
    assert features.classes[500] == "500"
    assert {t.get_text() for t in legend} == {*features.classes}
    result = ca.audit(model, (x, y), component="1", spaces="activations", steps=20)
    assert result.setting["classes"] == 3 and result.targets.names == features.classes
    assert result.targets.of(torch.arange(60)).equal(torch.eye(3).repeat(20, 1))

"""Published tables, joined to their data, give the values that they were written from."""

import pandas as pd
import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.data.annotations import is_word_list, join_concepts
from centroid_affinity.data.joining import join_samples
from centroid_affinity.data.sources import open_data

pytestmark = [
    pytest.mark.filterwarnings("error::centroid_affinity.CentroidAffinityWarning"),
    pytest.mark.filterwarnings("ignore:These columns"),
]
LEAVES = [f"{'oak' if n < 4 else 'yew'}/leaf{n}.png" for n in range(8)]
TORN, DRY = [1, 0, 0, 1, 0, 0, 1, 0], [0, 0, 1, 1, 1, 0, 1, 1]


def values(concepts, data, **options):
    """Each concept's values in the order of the samples. 9 is unknown."""
    data = open_data(data)
    targets, _ = join_concepts(concepts, data, **options)
    table = targets.of(torch.arange(len(data.samples))).nan_to_num(9)
    return dict(zip(targets.names, table.T.tolist(), strict=True))


def write(path, header, row, order=range(7, -1, -1)):
    lines = [
        row.format(
            n=n, id=n + 1, path=LEAVES[n], t=TORN[n], d=DRY[n], T=2 * TORN[n] - 1, D=2 * DRY[n] - 1
        )
        for n in order
    ]
    path.write_text(header + "\n".join(lines))
    return path


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("t.txt", "8\ntorn dry \n", "leaf{n}.png {T:2} {D:2}"),
        ("t.csv", ",torn,dry\n", "leaf{n}.png,{T},{D}"),
        ("t.txt", "leaf\ttorn\tdry\n", "leaf{n}\t{t}\t{d}"),
        ("t.txt", "leaf, torn, dry\n", "leaf{n}, {t}, {d}"),
        ("t.csv", "no,scene,photo,torn,fold,dry\n", "{id},/wood/{n}.png,{path},{t},{n},{d}"),
        ("t.csv", "code,name,torn,width,dry\n", "x{n},leaf{n},{t},3{n},{d}"),
        ("t.csv", '"","photo","torn","dry"\n', '"{id}","D:\\trees\\{path}",{t},{d}'),
        ("t.jsonl", "", '{{"torn": {t}, "file_name": "{path}", "dry": {d}}}'),
    ],
)
def test_tables_as_people_publish_them(save_images, name, header, row):
    folder = save_images(*LEAVES)
    path = write(folder / name, header, row)
    assert not is_word_list(path) and not is_word_list([str(path)])
    assert values(path, folder) == {"torn": TORN, "dry": DRY}


def test_a_dataframe_is_read_like_a_file(save_images):
    frame = pd.DataFrame({"age": range(20, 28), "torn": TORN, "photo": LEAVES, "dry": DRY})[::-1]
    folder = save_images(*LEAVES)
    assert values(frame, folder) == {"torn": TORN, "dry": DRY}
    assert values(frame.set_index("photo"), folder, columns=["dry"]) == {"dry": DRY}


@pytest.mark.parametrize("role", ["path", "text"])
def test_one_file_is_manifest_and_concept_table(save_images, role):
    path = save_images(*LEAVES) / "m.csv"
    inputs = LEAVES if role == "path" else [f"{'leaf ' * 30}{n}/1" for n in range(8)]
    columns = {role: inputs, "label": [0, 1] * 4, "split": ["train"] * 6 + ["test"] * 2}
    pd.DataFrame({**columns, "group": [*"aabbccdd"], "torn": TORN}).to_csv(path, index=False)
    assert values(path, path) == {"torn": TORN}
    targets = join_samples(ca.read_concepts(path), open_data(path).samples)
    assert targets.of(torch.arange(8)).flatten().tolist() == TORN


def test_a_table_for_each_split(save_images):
    folder = save_images(*(f"{split}/{n}.png" for split in ("train", "valid") for n in range(3)))
    (folder / "train/t.csv").write_text("file, wet\n0.png, 1\n1.png, 0\n2.png, -1")
    (folder / "valid/t.csv").write_text("file, wet\n0.png, -1\n1.png, 1\n2.png, 1")
    tables = [str(folder / split / "t.csv") for split in ("valid", "train")]
    assert not is_word_list(tables) and values(tables, folder) == {"wet": [1, 0, 9, 9, 1, 1]}

    (folder / "valid/0.png").write_bytes((folder / "train/1.png").read_bytes())
    with pytest.warns(ca.CentroidAffinityWarning, match="copies of training samples"):
        assert values(tables, folder) == {"wet": [1, 0, 9, 1, 1]}


def test_tables_by_class_and_by_image_add_up(save_images):
    folder = save_images(*LEAVES)
    tables = [write(folder / "t.csv", "image,torn\n", "{path},{t}")]
    tables.append(pd.DataFrame({"evergreen": [1, 0]}, ["Yew", "Oak"]))
    assert values(tables, folder) == {"torn": TORN, "evergreen": [0] * 4 + [1] * 4}
    with pytest.raises(ca.InputError, match="disagree on 'torn'"):
        values([tables[0], write(folder / "u.csv", "image,torn\n", "{path},{d}")], folder)


def test_rows_for_another_split_never_join(save_images):
    folder = save_images("test/oak/1.png", "test/oak/2.png")
    frame = pd.DataFrame({"wet": [1, 0]}, ["train/oak/1.png", "test/oak/2.png"])
    with pytest.warns(ca.CentroidAffinityWarning, match="'train/oak/1.png'|no row"):
        assert values(frame, folder / "test") == {"wet": [9, 0]}


@pytest.mark.parametrize("other", ["30_speed_limit", "speed_limit", "050.speed limit 2"])
def test_a_number_in_a_class_name_counts(other):
    frame = pd.DataFrame({"round": [1, 0]}, ["50_speed_limit", "stop"])
    with pytest.warns(ca.CentroidAffinityWarning, match="50_speed_limit|no row"):
        assert values(frame, (torch.eye(2), [other, "stop"])) == {"round": [9, 0]}


@pytest.mark.parametrize("classes", [2, 7, 8])
def test_one_row_too_many_is_still_a_table_by_sample(tmp_path, classes):
    data = torch.eye(8), (torch.arange(8) + 1) % classes
    path = write(tmp_path / "t.csv", "sample,torn\n8,1\n", "{n},{t}")
    with pytest.warns(ca.CentroidAffinityWarning, match="match no image.*'8'"):
        assert values(path, data) == {"torn": TORN}


def test_one_class_too_many_is_still_a_table_by_class():
    frame = pd.DataFrame({"odd": [0, 1, 0]})
    with pytest.warns(ca.CentroidAffinityWarning, match="match no class.*'2'"):
        assert values(frame, (torch.eye(8), TORN)) == {"odd": TORN}


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ('"","torn"\n', '"{id}",{t}', "count from 1 to 8"),
        ("id,photo,torn\n", "{n},{path},{t}", "No row .* matches"),
        (",tree,torn\n", "{n},kind {n},{t}", "No row .* matches"),
    ],
)
def test_row_numbers_never_stand_in_for_names(tmp_path, header, row, message):
    with pytest.raises(ca.InputError, match=message):
        values(write(tmp_path / "t.csv", header, row), torch.eye(8))


def test_two_columns_that_match_need_a_key(save_images):
    frame = pd.DataFrame({"torn": TORN, "left": LEAVES, "right": LEAVES[::-1]})
    folder = save_images(*LEAVES)
    with pytest.raises(ca.InputError, match="'left', 'right' all match"):
        values(frame, folder)
    assert values(frame, folder, key="right") == {"torn": TORN[::-1]}


@pytest.mark.parametrize(
    "text",
    [
        "snow",
        "red ball\nblue sky",
        "1.\tsnow\n2.\tno",
        "Boeing 737\nBoeing 747",
        "a\nb, c\nno entry",
    ],
)
def test_word_lists_stay_word_lists(tmp_path, text):
    (path := tmp_path / "words.txt").write_text(text)
    assert is_word_list(path) and is_word_list([path]) and is_word_list(text.split("\n"))
    assert not is_word_list(path, key="class")


def test_words_and_tables_do_not_mix(tmp_path):
    (tmp_path / "matrix.txt").write_text("1 0 1\n0 1 1\n")
    assert not is_word_list(tmp_path / "matrix.txt")
    with pytest.raises(ca.InputError, match="mixes files or tables with 'snow'"):
        is_word_list(["labels.csv", "snow"])
    with pytest.raises(ca.InputError, match="apply to a table"):
        is_word_list(["snow"], columns=["snow"])

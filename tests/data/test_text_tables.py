"""Files of texts as people save them, and the concepts that go with them."""

import csv

import pandas as pd
import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.data.annotations import join_concepts
from centroid_affinity.data.joining import join_rows
from centroid_affinity.data.sources import open_data

TEXTS = ["see a.png", " lead", "trail ", 'say "no", twice', '"Quoted" start', "one\ntwo", "a\r\nb"]
TEXTS += ["NA", "null", "007", "1.50", "---", "# Title", "#REF!", "a;b|c\td", "```", "x" * 140_000]
TEXTS += ["train", "text", "line\u2028separator", "naïve 北京 🙂", "back\\slash"]
SAVERS = {
    "plain.csv": lambda frame, path: frame.to_csv(path, index=False),
    "indexed.csv": lambda frame, path: frame.to_csv(path),
    "excel.csv": lambda frame, path: frame.to_csv(
        path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "quoted.tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t", quoting=1),
    "lines.jsonl": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, force_ascii=False
    ),
}


def texts_of(data):
    return [data.load(n) for n in range(len(data.samples))]


def values(concepts, data, **options):
    targets, _ = join_concepts(concepts, data, **options)
    return dict(
        zip(targets.names, targets.table[targets.index].T.nan_to_num(-1).tolist(), strict=True)
    )


@pytest.mark.parametrize("header", ["text", "Sentence", "content"])
@pytest.mark.parametrize("name", SAVERS)
def test_texts_come_back_as_written(tmp_path, name, header):
    odd = [n % 2 for n in range(len(TEXTS))]
    for others in ({}, {"label": odd[::-1], "odd": odd}):
        frame = pd.DataFrame({header: TEXTS, **others})
        SAVERS[name](frame, tmp_path / name)
        data = open_data(tmp_path / name)
        assert texts_of(data) == texts_of(open_data(frame)) == TEXTS and data.noun == "text"
    assert values(tmp_path / name, data) == values(frame[::-1], data) == {"odd": odd}
    assert data.samples.labels == odd[::-1]


def test_numbers_are_texts_too(tmp_path):
    (tmp_path / "t.csv").write_text("text,prime\n2,1\n04,0\n4,0\n1,0\n")
    data = open_data(tmp_path / "t.csv")
    assert texts_of(data) == ["2", "04", "4", "1"]
    assert values(tmp_path / "t.csv", data) == {"prime": [1, 0, 0, 0]}


@pytest.mark.parametrize("texts", [['"Well, no', "x", 'so"'], ['"Well" he said', "x", "y"]])
def test_a_file_that_never_quotes(tmp_path, texts):
    (tmp_path / "t.tsv").write_text("sentence\tlabel\n" + "".join(f"{t}\t1\n" for t in texts))
    assert texts_of(open_data(tmp_path / "t.tsv")) == texts


def test_reading_leaves_the_csv_modules_limit_alone(tmp_path):
    (tmp_path / "t.csv").write_text("text\na\nb\n")
    before = csv.field_size_limit()
    open_data(tmp_path / "t.csv")
    assert csv.field_size_limit() == before


def test_empty_texts_and_copies_are_left_out_with_their_concepts(tmp_path):
    (tmp_path / "a.csv").write_text("text,rude\nok,0\n,1\nok,1\nno,1\n")
    (tmp_path / "b.csv").write_text("text,rude\nno ,0\nyes,0\n")
    with pytest.warns(ca.CentroidAffinityWarning) as caught:
        data = open_data({"train": tmp_path / "a.csv", "test": tmp_path / "b.csv"})
    assert "rows 3 of a.csv" in str(caught[0].message).replace("'", "")
    assert "copies" in str(caught[1].message) and texts_of(data) == ["ok", "ok", "no", "yes"]
    assert values([tmp_path / "b.csv", tmp_path / "a.csv"], data) == {"rude": [0, 1, 1, 0]}


def test_a_table_of_its_own_joins_by_text_id_or_class():
    texts = {"id": [1, 0, 7, 5], "text": ["Apple", "apple", "and/or", "or"], "label": [0, 1, 0, 1]}
    data = open_data(pd.DataFrame(texts))
    assert values(pd.DataFrame({"id": [0, 1, 5, 7], "c": [1, 0, 0, 0]}), data) == {
        "c": [0, 1, 0, 0]
    }
    assert values(pd.DataFrame({"label": [1, 0], "c": [1, 0]}), data) == {"c": [0, 1, 0, 1]}
    by_text = pd.DataFrame({"c": [1, 0, 1, 0]}, ["APPLE", "apple", "and/or", "Apple"])
    for given in (data, open_data(texts["text"])):
        with pytest.warns(
            ca.CentroidAffinityWarning, match="no text.*'APPLE'|for the text '3: or'"
        ):
            assert values(by_text, given) == {"c": [0, 0, 1, -1]}
    with pytest.raises(ca.InputError, match="rows are numbered, and the samples are not"):
        values(pd.DataFrame({"c": [1, 0, 0, 1, 1]}), data)


def test_what_is_unclear_is_refused():
    with pytest.raises(ca.InputError, match="Call the one to use 'text'"):
        open_data(pd.DataFrame({"question": ["a", "b"], "passage": ["c", "d"]}))
    parts = {
        s: pd.DataFrame({"id": [0, 1], "text": [f"{s} a", f"{s} b"]}) for s in ("train", "test")
    }
    with pytest.raises(ca.InputError, match="Several texts of the data have the same 'id'"):
        values(pd.DataFrame({"id": [0, 1], "c": [0, 1]}), open_data(parts))
    assert open_data(torch.eye(3)).noun == "image"


@pytest.mark.parametrize("as_data", [list, lambda texts: pd.DataFrame({"text": texts})])
def test_stored_rows_match_texts_to_the_letter(tiny_gpt, as_data):
    texts = ["cat", "Dog", "red/not", "a " * 50, "cat"]
    rows = ca.extract(tiny_gpt, as_data(texts), "h.0", spaces="activations")["activations"]
    table = pd.DataFrame({"c": [1, 1, 1, 0, 1]}, ["cat", "dog", "not", "a " * 50, "cat"])
    with pytest.warns(ca.CentroidAffinityWarning, match="no text.*'dog'|no row for the text"):
        found = join_rows(table, rows, rows.labels).of(torch.arange(len(rows)))
    assert found[rows.sample.argsort(), 0].nan_to_num(-1).tolist() == [1, -1, -1, 0, 1]


def test_half_an_emoji_reaches_the_model_as_a_whole_character(tiny_gpt, tmp_path):
    (path := tmp_path / "t.jsonl").write_text(
        '{"text": "cat \\ud83d", "c": 1}\n{"text": "dog", "c": 0}'
    )
    for data in (path, ["cat \ud83d", "dog"]):
        assert ca.extract(tiny_gpt, data, "h.0", spaces="activations").text(0) == "cat \ufffd"
    assert values(path, open_data(path)) == {"c": [1, 0]}

"""Concept tables as people save them."""

import math

import pandas as pd
import pytest

import centroid_affinity as ca

EXPECTED = pd.DataFrame(
    {"has wings": [0, 1, 1], "null": [1, 0.9, math.nan], "NA": [0.25, 0, 1]},
    index=pd.Index(["zebra", "007", "None"], name="class"),
    dtype=float,
)
CLEAN = "class,has wings,null,NA\nzebra,0,1,0.25\n007,1,0.9,0\nNone,1,,1\n"
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Animals\n\n" + CLEAN,
    "title with commas": "Animals, by class,,\nMade in May,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", " , "),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "row numbers": ",class,has wings,null,NA\n0,zebra,0,1,0.25\n1,007,1,0.9,0\n2,None,1,,1\n",
    "fenced": f"```csv\n{CLEAN}```\n",
    "names last": "has wings,null,NA,class\n0,1,0.25,zebra\n1,0.9,0,007\n1,,1,None\n",
    "words": "class,has wings,null,NA\nzebra,No,TRUE,1/4\n007,yes,90%,false\nNone,Y,n/a,1.0\n",
    "bare percentages": "class,has wings,null,NA\nzebra,0,100,25\n007,100,90,0\nNone,100,,100\n",
}


def read(folder, content, name="table.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return ca.read_concepts(folder / name)


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_result(tmp_path, form):
    pd.testing.assert_frame_equal(read(tmp_path, SAVED[form]), EXPECTED)


@pytest.mark.parametrize("options", [{}, {"startrow": 2, "startcol": 1}])
def test_workbooks(tmp_path, options):
    with pd.ExcelWriter(tmp_path / "table.xlsx") as book:
        pd.DataFrame([["Made in May"]]).to_excel(book, sheet_name="notes", index=False)
        EXPECTED.astype({"has wings": bool}).to_excel(book, sheet_name="table", **options)
        if options:
            book.sheets["table"]["A1"] = "Animals"
    pd.testing.assert_frame_equal(ca.read_concepts(tmp_path / "table.xlsx"), EXPECTED)


def test_a_workbook_with_two_tables_is_refused(tmp_path):
    with pd.ExcelWriter(tmp_path / "table.xlsx") as book:
        for name in ("old", "new"):
            EXPECTED.to_excel(book, sheet_name=name)
    with pytest.raises(ca.InputError, match="sheets 'old', 'new'"):
        ca.read_concepts(tmp_path / "table.xlsx")


def test_a_column_of_remarks_is_reported_and_ignored(tmp_path):
    EXPECTED.assign(remarks=["checked", "", "ask"]).to_csv(tmp_path / "table.csv")
    with pytest.warns(ca.CentroidAffinityWarning, match="'remarks' hold text"):
        pd.testing.assert_frame_equal(ca.read_concepts(tmp_path / "table.csv"), EXPECTED)


def test_a_repeated_row_is_reported_and_used_once(tmp_path):
    with pytest.warns(ca.CentroidAffinityWarning, match="repeats the rows for 'None'"):
        pd.testing.assert_frame_equal(read(tmp_path, CLEAN + "None,1,,1\n"), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs a header"),
        ("snow\ngrass\n", "needs a header"),
        ("class,a,b\n", "needs a header"),
        ("zebra,0,1\nwasp,1,1\n", "row 1: expected a header"),
        (CLEAN.replace("0.9", "often"), "row 3, concept 'null': cannot use 'often'"),
        (CLEAN.replace("0.9", "11"), "row 3, concept 'null': cannot use '11'"),
        (CLEAN.replace("0.9", "-1"), "cannot use '-1'"),
        (CLEAN.replace("0.9", "inf"), "cannot use 'inf'"),
        (CLEAN.replace("0.9", "0,9"), "no name in the header"),
        (CLEAN.replace("NA", "null"), "more than one column for 'null'"),
        (CLEAN.replace("007", ""), "row 3: the class or file name is missing"),
        (CLEAN + "zebra,1,1,1\n", "conflicting rows for 'zebra'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("zebra", "zèbre").encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(ca.InputError, match=message):
        read(tmp_path, content)


def test_missing_and_mislabelled_files(tmp_path):
    with pytest.raises(ca.NotFoundError, match="is not a file"):
        ca.read_concepts(tmp_path / "absent.csv")
    with pytest.raises(ca.InputError, match="as a workbook"):
        read(tmp_path, CLEAN, "table.xlsx")


@pytest.mark.parametrize(("name", "limit"), [("huge.csv", 200), ("huge.xlsx", 20)])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, name, limit):
    with (tmp_path / name).open("wb") as file:
        file.truncate((limit + 1) * 10**6)
    with pytest.raises(ca.InputError, match=f"has {limit + 1} MB.*is {limit} MB"):
        ca.read_concepts(tmp_path / name)

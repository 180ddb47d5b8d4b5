"""Concept tables as people save them."""

import cProfile
import math

import openpyxl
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
    "R's write.csv": '"","class","has wings","null","NA"\n"1","zebra",FALSE,1,0.25\n'
    '"2","007",TRUE,0.9,0\n"3","None",TRUE,NA,1\n',
    "aligned by spaces": 'class "has wings" null NA\nzebra  0 1 0.25\n007  1 0.9 0\nNone 1 NA 1',
    "Markdown": "".join(f"| {line.replace(',', ' | ')} |\n" for line in CLEAN.splitlines()).replace(
        "\n", "\n| --- | --- | --- | --- |\n", 1
    ),
    "joined files": CLEAN.replace("007", "\ufeff" + CLEAN.splitlines()[0] + "\n007"),
    "comments": "# animals\n" + CLEAN + "# the end\n",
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
    with pytest.warns(ca.CentroidAffinityWarning, match=r"left out: 'remarks'"):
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
        ("zebra,red,1\nwasp,grey,0\n", "the names are missing"),
        ("1 0 1\n0 1 1\n", "the names are missing"),
        ("a.png,red,1\nb.png,grey,0\n", "the names are missing"),
        ("-1.00 12.34 0.50\n3.10 0.00 9.25\n", "the names are missing"),
        ("class a b\npolar bear 1 0\nwasp 0 1\n", "row 2 does not have the header's 3 cells"),
        ("class,a\nzebra,0,9\nwasp,0,5\n", "no name in the header"),
        (CLEAN.replace("007", '"007'), "Check its quotes"),
        (CLEAN.replace("0.9", "#REF!"), "row 3, column 'null': #REF!"),
        (CLEAN.replace("007", "#DIV/0!"), "row 3, column 'class': #DIV/0!"),
        ("class,age,height\nzebra,12,88\nwasp,3,2\n", "has no concept: only 'age'"),
        ("image,trait,value\na.png,tall,1\na.png,wide,0\n", "DataFrame.pivot"),
        (",digit,round\n0,8,1\n1,1,0\n2,0,1\n", "Pass key='digit'"),
        ("zebra,0,1\nwasp,1,1\n", "row 1: expected a header"),
        (CLEAN.replace("0.9", "often"), "row 3, concept 'null': cannot use 'often'"),
        (CLEAN.replace("0.9", "11"), "row 3, concept 'null': cannot use '11'"),
        (CLEAN.replace("0.9", "-2"), "cannot use '-2'"),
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


def column(folder, cells, name="x", **options):
    """The concepts that one column gives, beside a flag that nothing may change. 9 is unknown."""
    rows = [f"{n}.png,{cell},{n % 2}" for n, cell in enumerate(cells.split(","))]
    (folder / "t.csv").write_text("\n".join([f"image,{name},flag", *rows]))
    found = ca.read_concepts(folder / "t.csv", **options).fillna(9).to_dict("list")
    assert "columns" in options or found.pop("flag") == [n % 2 for n in range(len(rows))]
    return found


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", "1,-1,-1,1", {"x": [1, 0, 0, 1]}),
        ("x", "-1,-1,-1", {"x": [0, 0, 0]}),
        ("x", "1.0,-1.0,,0.0", {"x": [1, 9, 9, 0]}),
        ("x", ",,", {"x": [9, 9, 9]}),
        ("has_id", "1,0,0", {"has_id": [1, 0, 0]}),
        ("wet %", "80,1,0,55", {"wet %": [0.8, 0.01, 0, 0.55]}),
        ("sex", "F,M,F,F,", {"sex=F": [1, 0, 1, 1, 9], "sex=M": [0, 1, 0, 0, 9]}),
        ("x", "red,Red.,ｒｅｄ,grey,NA", {"x=grey": [0, 0, 0, 1, 9], "x=red": [1, 1, 1, 0, 9]}),
        ("x", "wet|old,old,wet,old", {"x=old": [1, 1, 0, 1], "x=wet": [1, 0, 1, 0]}),
    ],
)
def test_a_column_is_judged_alone(tmp_path, name, cells, expected):
    assert column(tmp_path, cells, name) == expected


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("age", "0,100,35,62"),
        ("x", "-0.5,0.3,-0.9,0.1"),
        ("x", "0,1,2,0,1,2"),
        ("x", "0,1,2"),
        ("fold", "0,1,2,0"),
        ("label", "0,1,1,0"),
        ("is_training_image", "0,1,1,0"),
        ("set", "train,test,train,train"),
        ("PatientID", "p1,p1,p2,p2"),
        ("backdrop", "/yard/0.png,/yard/1.png,/yard/2.png"),
    ],
)
def test_ids_splits_and_measurements_are_left_out_by_name(tmp_path, name, cells):
    with pytest.warns(ca.CentroidAffinityWarning, match=f"left out: '{name}'"):
        assert column(tmp_path, cells, name) == {}


def test_columns_and_key_settle_the_rest(tmp_path):
    found = column(tmp_path, "1,2,2,3,1,3", "grade", columns=["grade"])
    assert found == {f"grade={n}": [float(n == c) for c in "122313"] for n in "123"}
    assert column(tmp_path, "0,1,1", "index", columns="index") == {"index": [0, 1, 1]}
    with pytest.raises(ca.InputError, match="concept 'age': cannot use '20'"):
        column(tmp_path, "20,23,26,29", "age", columns=["age"])
    for option in ({"columns": ["agee"]}, {"key": "agee"}):
        with pytest.raises(ca.InputError, match="Did you mean 'age'"):
            column(tmp_path, "20,23", "age", **option)
    assert list(ca.read_concepts(tmp_path / "t.csv", key="age", columns=["flag"]).index) == [
        "20",
        "23",
    ]


def test_json_lines(tmp_path):
    EXPECTED.reset_index().to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    pd.testing.assert_frame_equal(ca.read_concepts(tmp_path / "t.jsonl"), EXPECTED)
    lines = '{"file": "a.png", "is": {"wet": true}}\n\n{"file": "b.png", "old": 0}'
    found = read(tmp_path, lines, "t.jsonl").fillna(9).to_dict("list")
    assert found == {"is.wet": [1, 9], "old": [9, 0]}
    with pytest.raises(ca.InputError, match="row 3 is not one JSON record"):
        read(tmp_path, lines[:-1], "t.jsonl")


@pytest.mark.parametrize(("cell", "message"), [("#REF!", "row 3.*#REF!"), ("=1-B2", "no results")])
def test_a_workbooks_broken_formula_is_no_unknown(tmp_path, cell, message):
    book = openpyxl.Workbook()
    for row in (["class", "wet"], ["zebra", 1], ["wasp", cell]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(ca.InputError, match=message):
        ca.read_concepts(tmp_path / "t.xlsx")


def test_work_grows_in_step_with_the_columns(tmp_path):
    def calls(width):
        table = pd.DataFrame([[0] * width, [1] * width], ["a", "b"]).add_prefix("c")
        table.to_csv(tmp_path / "t.csv")
        with cProfile.Profile() as profile:
            assert ca.read_concepts(tmp_path / "t.csv").shape == (2, width)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(800) < 4.2 * calls(200)


def test_measurements_beside_a_flag_are_no_table_of_percentages(tmp_path):
    with pytest.warns(ca.CentroidAffinityWarning, match="left out: 'age'.*'score'"):
        table = read(tmp_path, "image,age,score,wet\na.png,0,100,1\nb.png,100,35,0\nc.png,7,9,0")
    assert table.to_dict("list") == {"wet": [1, 0, 0]}


@pytest.mark.parametrize(
    "text",
    [
        "file,age,visits\na.png,100,0\nb.png,35,4\nc.png,62,1",
        "class,speed,legs,teeth\nx,100,0,0\ny,35,4,42\nz,62,6,100",
    ],
)
def test_measurements_never_become_hundredths(tmp_path, text):
    with pytest.raises(ca.InputError, match="percentage"):
        read(tmp_path, text)


@pytest.mark.parametrize(("others", "header"), [(1, "speed"), (12, "Age")])
def test_a_measurement_among_bare_percentages_is_left_out(tmp_path, others, header):
    shares = {f"common {n}": [100, 12.5, 0, 40] for n in range(3)}
    shares |= {f"rare {n}": [0, 2.5, 30, 7] for n in range(others - 1)}
    frame = pd.DataFrame(shares, [*"wxyz"])
    with pytest.warns(ca.CentroidAffinityWarning, match=f"out: '{header}'.*write % in"):
        found = read(tmp_path, frame.assign(**{header: [0, 35, 62, 9]}).to_csv())
    pd.testing.assert_frame_equal(found, frame / 100)


def test_a_header_longer_than_any_cell_may_be(tmp_path):
    names = [f"{'very ' * 200}{n}" for n in range(200)]
    pd.DataFrame([[0] * 200, [1] * 200], ["a", "b"], names).to_csv(tmp_path / "t.csv")
    assert list(ca.read_concepts(tmp_path / "t.csv")) == names

import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Config, UserError, storage
from engine.data import sources
from engine.data.labels.matching import AMBIGUOUS, Matcher
from engine.data.sources import tabular

CLEAN = "id,label,size,shade\n007,1,1.5,0.25\n12e345,0,2,30\nNA,1,-3.25,4\n"


def read(tmp_path, text, **settings):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return sources.find_rows(Config(data=path, **settings))


def test_ids_stay_text(tmp_path):
    rows = read(tmp_path, CLEAN)
    assert rows["id"].tolist() == ["007", "12e345", "NA"]
    assert tabular.values(rows, ["size"]).ravel().tolist() == [1.5, 2, -3.25]


@given(
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    mark=st.sampled_from(["", "\ufeff"]),
    title=st.sampled_from([[], [["Study 4"]], [["Biopsies, 2026", "", "", ""], []]]),
    spelling=st.sampled_from(
        [("0", "1"), ("0.0", "1.00E+00"), ("False", "True"), ("FALSE", "TRUE")]
    ),
    changes=st.sets(st.sampled_from(["commas", "index", "header", "blank", "trailing"])),
)
def test_untidy_tables_equal_the_clean_one(
    tmp_path_factory, separator, ending, mark, title, spelling, changes
):
    header, *rows = [line.split(",") for line in CLEAN.splitlines()]
    rows = [[name, spelling[int(label)], *values] for name, label, *values in rows]
    if "commas" in changes and separator != ",":
        rows = [[cell.replace(".", ",") for cell in row] for row in rows]
    if "header" in changes:
        header = [f" {name.upper()} " for name in header]
    if "index" in changes:
        header, rows = ["", *header], [[str(n), *row] for n, row in enumerate(rows)]
    if "blank" in changes:
        rows = [rows[0], [], *rows[1:], [""] * len(header)]
    if "trailing" in changes:
        header = [*header, ""]
    quoted = ([f'"{c}"' if "," in c else c for c in row] for row in [*title, header, *rows])
    folder = tmp_path_factory.mktemp("table")
    text = mark + ending.join(separator.join(row) for row in quoted)
    untidy, clean = (read(folder, each).drop(columns="label_source") for each in (text, CLEAN))
    pd.testing.assert_frame_equal(untidy, clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.5", "big"), "line 2, column size: 'big' is not a number"),
        (CLEAN.replace(",30", ","), "line 3, column shade: the cell is empty"),
        (CLEAN.replace("1.5", "inf"), "line 2, column size"),
        (CLEAN.replace("1.5", '"1,500"'), "decimal comma or a thousands separator"),
        (CLEAN + "007,0,1.5,0.25\n", "gives 007 more than one label"),
        (CLEAN + "x,0,1,2,3\n", "line 5 has more cells"),
        (CLEAN.replace("label", "outcome"), "Pass --label_column"),
        (CLEAN.replace("shade", "Size"), "two columns called size"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("NA", "é").encode("cp1252"), "not UTF-8"),
        ("", "no rows"),
    ],
)
def test_a_fault_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


def test_ids_find_their_files():
    paths = ["a/007.TIF", "a/7.tif", "a/x.png", "b/x.png"]
    ids = ["007", "7.tif", r"C:\scans\b\x.png", "./a/x", "gone"]
    assert Matcher(paths).positions([*ids, "x"]).tolist() == [0, 1, 3, 2, -1, AMBIGUOUS]


def test_blank_labels_are_left_out_and_ids_are_no_features(tmp_path):
    text = "PatientID,SampleID,diagnosis,target,size\n7,1,M,1,2\n7.0,2,B,0,3\n8,3,NaN,,\n"
    rows = read(tmp_path, text)
    assert tabular.features_of(rows) == ("size",)
    assert rows["left_out"].tolist() == ["", "", "blank labels"]
    assert rows["group"].tolist() == ["7", "7", "8"]


@given(st.lists(st.text("=+-@'\"1.a, \n", min_size=1), min_size=1))
def test_written_text_cannot_be_a_formula_and_reads_back(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("csv") / "out.csv"
    scores = np.random.default_rng(0).random(len(names))
    storage.write_csv(path, pd.DataFrame({"id": names, "p": scores}))
    assert storage.read_csv(path)["p"].tolist() == scores.tolist()
    assert storage.read_csv(path)["id"].tolist() == names
    with path.open(newline="") as written:
        for cell, _ in csv.reader(written):
            assert cell[0] not in "=+-@" or np.isfinite(float(cell))

import csv

import pytest

from scripted import Script


def rows_of(text):
    return list(csv.DictReader(text.removeprefix("\ufeff").splitlines()))


def test_a_row_for_each_batch_with_unmeasured_values_empty(export):
    rows = rows_of(export(Script(gpu=False).batches(5, wait_ms=10).end(), "csv"))
    assert len(rows) == 5
    assert rows[2] == {
        **{"slide": "slide.svs", "lane": "0", "batch": "2", "tiles": "64", "x": "14", "y": "6"},
        **{"ready_batches": "0", "start_s": "3.060000", "end_s": "3.090000"},
        **{"duration_ms": "30.000", "loader_wait_ms": "10.000", "forward_ms": "20.000"},
        **{"preprocess_ms": "0.000", "other_ms": "0.000", "labels": "random weights"},
        **{"ready_wait_ms": "", "gpu_decode_ms": "", "copy_ms": "", "write_ms": ""},
    }


@pytest.mark.parametrize(
    "name", ["=1+1", "+A1", "-2", "@SUM(A1)", " =1", "1E5", "007", "3-4", "MARCH1", "Sep-2", "TRUE"]
)
def test_names_that_a_spreadsheet_would_convert_are_marked_as_text(export, name):
    assert rows_of(export(Script(name).batches(1), "csv"))[0]["slide"] == f"'{name}"


@pytest.mark.parametrize("name", ["TCGA-02-0001", 'a,"b";=1', "marrow", "Müller"])
def test_other_names_are_unchanged(export, name):
    text = export(Script(name).batches(1), "csv")
    assert rows_of(text)[0]["slide"] == name
    assert text.startswith("\ufeff") != name.isascii()


def test_a_line_break_in_a_name_cannot_begin_a_row(export):
    assert [row["slide"] for row in rows_of(export(Script("a\n=1").batches(1), "csv"))] == ["a?=1"]


def test_every_lane_has_its_rows(export, two_lanes):
    found = [(row["lane"], row["slide"]) for row in rows_of(export(two_lanes, "csv"))]
    assert found == [("0", "slide.svs")] * 200 + [("1", "b.svs")] * 50

import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from msgspec.structs import replace

from wsiprof.engine.outputs.difference import measure_gap
from wsiprof.events.facts import Resume

from scripted import Script

FEATURES = np.random.default_rng(0).random((50, 8), np.float32)
COORDS = np.column_stack([np.arange(50) % 7, np.arange(50) // 7]) * 224


def write(path, features=FEATURES, coords=COORDS, **attributes):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"], file["coords"] = features, coords
        file.attrs.update({"slide_fingerprint": "f", "weights_sha256": "w"} | attributes)
    return Path(path)


@pytest.fixture
def between(session, document):
    def run(ours, theirs):
        pair = session("a.json", embeddings=ours), session("b.json", embeddings=theirs)
        return document(*pair)["comparisons"][0]["embeddings"]

    return run


def test_tiles_are_matched_by_slide_and_place(between, compare_files):
    changed, rows = FEATURES.copy(), np.arange(48, 0, -4)
    changed[8, 3] += 0.25
    changed[12, 0] = np.nan
    ours = [write("a/x.h5"), write("a/y.h5", FEATURES + 9, slide_fingerprint="g")]
    found = between(ours, [write("b/y.h5", changed[rows], COORDS[rows])])
    assert found["max_abs"] == pytest.approx(0.25)
    assert (found["tiles"], found["unmatched_tiles"], found["not_finite_tiles"]) == (12, 38, 1)
    assert "largest difference 0.25 over 11 tiles" in compare_files("a.json", "b.json")[1].out


def test_files_that_were_cut_short_are_found_after_their_folders_have_moved(between):
    Path("a").mkdir(), Path("b").mkdir()
    write("a/partial/x.h5"), write("b/partial/x.h5", FEATURES + 1)
    found = between(["/gone/a/partial/x.h5"], ["/gone/b/partial/x.h5"])
    assert (found["tiles"], found["max_abs"]) == (50, pytest.approx(1))


def test_a_place_that_is_listed_twice_matches_row_for_row():
    ours, theirs = [0, 1, 0, 2, 0], [2, 0, 0, 1]
    first = write("a.h5", FEATURES[:5], COORDS[ours])
    assert measure_gap(first, first) == (5, 0, 0, 0)
    assert measure_gap(first, write("b.h5", FEATURES[[3, 0, 2, 1]], COORDS[theirs])) == (4, 1, 0, 0)


def test_the_slides_that_a_resumed_run_skipped_are_compared(session, document):
    write("b/x.h5", FEATURES + 1)
    resumed = Script(planned=40).batches(40).end()
    resumed.run = replace(
        resumed.run,
        settings=resumed.run.settings | {"embeddings": "b"},
        resume=Resume(skipped=1, doubtful=0, examples=[]),
    )
    pair = session("a.json", embeddings=[write("a/x.h5")]), resumed.save(Path("b.json"))
    assert document(*pair)["comparisons"][0]["embeddings"]["max_abs"] == pytest.approx(1)
    (found,) = document(session("first.json", embeddings=["b/x.h5"]), "b.json")["comparisons"]
    assert found["embeddings"]["notes"] == [f"both use {Path('b').resolve()}, in which one resumed"]


def test_a_relative_path_is_sought_beside_its_result_first(session, document):
    write("x.h5"), write("a/x.h5"), write("b/x.h5", FEATURES + 1)
    pair = [session(f"{folder}/run.json", embeddings=["x.h5"]) for folder in "ab"]
    assert document(*pair)["comparisons"][0]["embeddings"]["max_abs"] == pytest.approx(1)


def test_what_cannot_be_compared_is_said(between):
    ours = write("a/x.h5")
    Path("junk.h5").write_text("junk")
    for theirs, note in {
        ours: "one overwrote the other",
        "gone.h5": "is missing",
        "junk.h5": "cannot read",
        write("wide.h5", np.tile(FEATURES, 2)): "8 and 16 features",
        write("flat.h5", FEATURES[0]): "lacks features",
        write("later.h5", weights_sha256="other"): "was overwritten",
        write("b/x.h5", slide_fingerprint="g"): "none of the same slide",
    }.items():
        found = between([ours], [theirs])
        assert found["max_abs"] is None
        assert len(found["notes"]) == 1 and note in found["notes"][0]
    assert between([ours], []) is None


def test_memory_stays_far_below_the_files_size():
    rows = 40_000
    for name in ("a.h5", "b.h5"):
        with h5py.File(name, "w") as file:
            file.create_dataset("features", (rows, 1024), np.float32)
            file["coords"] = np.column_stack([np.arange(rows)] * 2)
    tracemalloc.start()
    gap = measure_gap(Path("a.h5"), Path("b.h5"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (gap.shared, gap.largest) == (rows, 0)
    assert peak < rows * 1024 * 4 / 3

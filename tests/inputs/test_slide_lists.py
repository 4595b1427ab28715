import os
import unicodedata
from pathlib import Path

import pytest

from wsiprof import InputError
from wsiprof.inputs import slide_list, tables
from wsiprof.inputs.coords_and_masks import COORDINATES, MASK, find_companion
from wsiprof.inputs.slide_list import gather_slides
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.settings import Settings


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(b"")


def listed(text, encoding="utf-8", path="list.csv", **settings):
    Path(path).write_bytes(text.encode(encoding))
    entries = gather_slides(Settings(manifest=path, **settings))
    return [(entry.id, os.path.relpath(entry.path), entry.slide_mpp) for entry in entries]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("sample_id,image_path,spacing_at_level_0\n007,é.svs,0.25\n1.10,b.svs,\n", "utf-8"),
        ("Sample ID;Image Path;MPP\r\n007;é.svs;0,25\r\n;;\r\n1.10;b.svs;NA\r\n", "utf-8-sig"),
        ("sep=;\r\nSAMPLE_ID;IMAGE_PATH;MPP;\r\n007;é.svs;0,25;\r\n1.10;b.svs", "cp1252"),
        ("sample_id\twsi\tmpp\r007\té.svs\t.25\r1.10\tb.svs\r", "utf-16"),
        ('WSI\n\n,mpp, sample_id ,wsi\n0, "0,25",007 ,é.svs\n# to do\n1,,1.10,"b.svs" \n', "utf-8"),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(text, encoding):
    touch("é.svs", "b.svs")
    assert listed(text, encoding) == [("007", "é.svs", 0.25), ("1.10", "b.svs", None)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["37°C", "MüllerMüller", "ÀÉÎÕÜ", "œ€", "£5", "ééé"])
def test_names_that_look_like_no_language_keep_their_letters(name, encoding):
    touch(f"{name}.svs")
    for text in (f"{name}.svs", f"# coding: latin-1\nwsi\n{name}.svs\n"):
        assert listed(text, encoding) == [(name, f"{name}.svs", None)]


@pytest.mark.parametrize(("note", "encoding"), [("胃がん、", "shift_jis"), ("très", "mac_roman")])
def test_notes_in_another_code_page_do_no_harm(note, encoding):
    touch("a.svs")
    assert listed(f"wsi,notes\na.svs,{note}\n", encoding) == [("a", "a.svs", None)]


def test_a_list_in_no_known_encoding_is_refused():
    Path("list.csv").write_bytes("wsi\na.svs\n".encode("utf-16-le"))
    with pytest.raises(InputError, match=r"is not text.* save it as UTF-8"):
        gather_slides(Settings(manifest="list.csv"))


@pytest.mark.parametrize("header", ["slide_id\n", "wsi\n", ""])
def test_a_list_picks_from_a_folder_with_or_without_extensions(header):
    accent = unicodedata.normalize("NFD", "é")
    names = ["a.2.svs", "a.1.svs", "R&D, [1] (2).SVS", f"{accent}.ome.tif", "m.mrxs", "sub/c.tif"]
    touch(*(f"in/{name}" for name in [*names, "m/Data.dat", "unlisted.svs"]))
    text = header + "a.2.svs\na.1\nR&D,\xa0[1] (2).svs\né\nm\nsub\\c.tif\na.2\n"
    ids = ["a.2", "a.1", "R&D, [1] (2)", accent, "m", "c"]
    expected = [(id, f"in/{name}", None) for id, name in zip(ids, names, strict=True)]
    assert listed(text, slide=("in",)) == expected


def test_relative_paths_are_beside_the_list_or_else_in_the_working_directory(tmp_path):
    touch("lists/a.svs", "a.svs", "b.svs", "m.png", "extra.svs")
    text = "image_path,mask_path\na.svs,m.png\nb.svs,\n"
    found = listed(text, path="lists/l.csv", slide=("extra.svs", "b.svs"))
    assert [path for _, path, _ in found] == ["lists/a.svs", "b.svs", "extra.svs"]
    masks = [entry.mask for entry in gather_slides(Settings(manifest="lists/l.csv"))]
    assert masks == [str(tmp_path / "m.png"), None]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("case,slide_id\n# 1,a\n# to do\n# padded,\n# x, y, z\n2,b\n", ["a", "b"]),
        ("slide_id\n# 5\n# to do\na\n", ["# 5", "a"]),
        ("# 5.svs\n# to do\na.svs\n", ["# 5", "a"]),
        ("Slides, WSI, 2024\nslide_id,label\na,1\n", ["a"]),
        ("WSI\n\nslide_id\ngone\na\n", ["gone", "a"]),
        ("slide_id,kind\na,WSI\nb,WSI\n", ["a", "b"]),
        ("wsi\na.svs\nwsi\nb.svs\n", ["a", "b"]),
        ("slide_id,path\nb,a.svs\nb,features/b.pt\n", ["a", "b"]),
    ],
)
def test_rows_are_told_from_comments_and_titles(text, ids):
    touch("a.svs", "b.svs", "# 5.svs", "features/b.pt")
    assert [id for id, *_ in listed(text)] == ids


def test_a_spacings_column_may_state_its_unit():
    touch("a.svs")
    assert listed("wsi,MPP (µm/px)\na.svs,0.5\n") == [("a", "a.svs", 0.5)]
    with pytest.raises(InputError, match="mpp is in 'nm'"):
        listed("wsi,MPP [nm]\na.svs,500\n")


def test_a_folder_has_tiffs_under_all_their_extensions():
    touch("in/a.qptiff", "in/b.btf", "in/c.ome.btf", "in/d.tf2", "in/e.TF8", "in/f.ptif")
    ids = [entry.id for entry in gather_slides(Settings(slide=("in",)))]
    assert ids == ["a", "b", "c.ome", "d", "e", "f"]


def test_missing_slides_stay_in_the_list_with_their_own_ids():
    touch("a.svs")
    assert [id for id, *_ in listed("slide_id\ngone.1\na\ngone.2\n")] == ["gone.1", "a", "gone.2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column that names slides"),
        ("name,mpp\na.svs,1\n", "no column that names slides"),
        ("wsi\n", "lists no slide"),
        ("wsi\ngone.svs\n", "no slide that list.csv lists exists"),
        ("wsi\na.svs\nother/a.svs\n", "share the id 'a'"),
        ("wsi,mpp\na.svs,1\na.svs,2\n", "two spacings"),
        ("wsi,mpp\na.svs,0,5\n", "line 2: it has 3 cells"),
        ("wsi,mpp\n\na.svs,40x\n", "line 3: '40x' is not a spacing"),
        ("wsi,mpp\na.svs,0\n", "not a spacing"),
        ("wsi,mpp\n,0.5\n", "wsi is empty"),
        ("wsi,WSI\na.svs,b.svs\n", "two columns are named wsi"),
        ('wsi,note\na.svs,"open\nb.svs,\n', "line 2: .* check its quotes"),
        ("sample_id,image_path\n../up,a.svs\n", "cannot name a file"),
        ("slide_id\nb\n", "add its extension"),
        ("PK\x03\x04", "save it as CSV"),
        pytest.param("wsi\n" + "a" * 70_000, "line 2: it is over the limit", id="long"),
    ],
)
def test_a_bad_list_is_refused_with_its_cause(text, message):
    touch("a.svs", "other/a.svs", "b.svs", "b.tif")
    with pytest.raises(InputError, match=message):
        listed(text)


def test_a_list_past_the_limits_is_refused_unread():
    with pytest.raises(InputError, match="rows, over the limit"):
        listed("wsi\n" + "a\n" * (slide_list.MAX_SLIDES + 100))
    os.truncate("list.csv", tables.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 128 MiB"):
        gather_slides(Settings(manifest="list.csv"))


@pytest.mark.parametrize("flag", ["coords", "mask"])
@pytest.mark.parametrize(
    ("given", "message"),
    [("gone", "there is no"), ("other/c.h5", "is for one slide"), ("other", "for any slide")],
)
def test_coordinates_and_masks_that_cannot_serve_are_refused_at_once(flag, given, message):
    touch("in/a.svs", "in/b.svs", "other/c.h5", "other/c.png")
    with pytest.raises(InputError, match=message):
        gather_slides(Settings(slide=("in",), **{flag: given}))


def test_a_folder_is_matched_by_each_tools_naming():
    files = {"a.1": "a.1.h5", "a.2": "a.2_patches.h5", "a": "a.coordinates.npz", "[b]": "[b].CSV"}
    files |= {"é & c": "é & c.npy", "empty": "empty.coordinates.meta.json"}
    touch(*(f"c/{name}" for name in [*files.values(), "a.coordinates.meta.json", "d.h5", "d.csv"]))
    for id, name in files.items():
        assert find_companion(COORDINATES, "c", SlideEntry(f"/{id}.SVS", id)) == f"c/{name}"
    assert find_companion(COORDINATES, "c", SlideEntry("/a.1.svs", "007")) == "c/a.1.h5"
    with pytest.raises(InputError, match=r"no coordinates for a\.3"):
        find_companion(COORDINATES, "c", SlideEntry("/a.3.svs", "a.3"))
    with pytest.raises(InputError, match="each match d"):
        find_companion(COORDINATES, "c", SlideEntry("/d.svs", "d"))


def test_a_slide_is_not_its_own_mask():
    touch("in/a.tif", "in/a_mask.tif", "in/b.tif", "masks/b.tif")
    assert find_companion(MASK, "in", SlideEntry("in/a.tif", "a")) == "in/a_mask.tif"
    assert find_companion(MASK, "masks", SlideEntry("in/b.tif", "b")) == "masks/b.tif"
    with pytest.raises(InputError, match="no mask for b"):
        find_companion(MASK, "in", SlideEntry("in/b.tif", "b"))


def test_masks_among_the_slides_are_not_slides():
    touch("in/a.svs", "in/a_mask.tif", "in/b.tif", "in/b_mask.tif")
    assert [entry.id for entry in gather_slides(Settings(slide=("in",), mask="in"))] == ["a", "b"]


def test_a_cohort_lists_each_folder_once(monkeypatch):
    touch(*(name for n in range(200) for name in (f"in/{n:03}.svs", f"c/{n:03}.h5")))
    Path("list.csv").write_text("slide_id\n" + "".join(f"{n:03}\n" for n in range(200)))
    listings, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listings.append(folder) or listdir(folder))
    entries = gather_slides(Settings(manifest="list.csv", slide=("in",), coords="c"))
    assert len({find_companion(COORDINATES, "c", entry) for entry in entries}) == 200
    assert len(listings) == 2

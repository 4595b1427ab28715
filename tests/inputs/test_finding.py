"""Which slides a folder, a file or a list's row gives, and which files make up each."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest

from wsiprof import InputError
from wsiprof.engine.slides.open import read_header
from wsiprof.inputs.coords_and_masks import COORDINATES, find_companion
from wsiprof.inputs.slide_files import files_of, find_slides
from wsiprof.inputs.slide_list import gather_slides
from wsiprof.settings import Settings

from support import stained
from vendor_slides import write_dicom, write_mrxs

PIXELS = stained(256, 256)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(b"")


def find(*slide, rows=None, **settings):
    """Each slide's path by its id, and the notices."""
    if rows is not None:
        Path("list.csv").write_text(rows)
        settings["manifest"] = "list.csv"
    notices = []
    slides = gather_slides(Settings(slide=slide, **settings), notices)
    found = {entry.id: os.path.relpath(entry.path) for entry in slides}
    assert len(found) == len(slides)
    return found, "\n".join(notices).replace(f"{Path.cwd()}/", "")


def test_subfolders_are_searched_through_links_but_not_round_loops():
    touch("in/top.svs", "in/u1/a.svs", "in/u1/logs/a.parcel", "in/b.svs/b.svs", "far/c.svs")
    touch("neighbour/d.svs")
    for link, target in {"far": "../far", "u1/up": "..", "out": "..", "u2": "u1"}.items():
        Path("in", link).symlink_to(target)
    expected = {"top": "in/top.svs", "b": "in/b.svs/b.svs", "c": "in/far/c.svs", "a": "in/u1/a.svs"}
    assert find("in") == find("in", "in/u1", "in/top.svs") == (expected, "")
    assert find("in", rows="slide_id\ntop\nb\nc.svs\na\n") == (expected, "")
    assert find_slides(["in/u1"]) == [str(Path("in/u1/a.svs").absolute())]


@pytest.mark.parametrize(
    ("others", "settings", "reason"),
    [
        (["in/.b.svs"], {}, "hidden files"),
        (["in/a_mask.tif"], {}, "masks of other slides"),
        (["in/labels/a_tissue_mask.tiff"], {}, "masks of other slides"),
        (["in/masks/a.tif"], {}, "masks of other slides"),
        (["in/masks/a_seg.tif"], {}, "masks of other slides"),
        (["in/m/b.tif", "in/m/a.png"], {"mask": "in/m"}, "--mask folder"),
        (["in/c/b.tif", "in/c/a.h5"], {"coords": "in/c"}, "--coords folder"),
        (["in/e/maps/b.tif"], {"embeddings": "in/e"}, "--embeddings folder"),
        (["in/fast/0/b.svs"], {"stage": "in/fast"}, "--stage folder"),
        (["in/stitches/b.tif", "in/process_list_autogen.csv"], {}, "CLAM's output"),
        (["in/20x_256px_0px_overlap/b.tif", "in/contours_geojson/a.json"], {}, "TRIDENT's output"),
    ],
)
def test_what_is_passed_over_is_said_and_can_be_named(others, settings, reason):
    touch("in/x/y/a.svs", "in/x/y/._a.svs", *others)
    found, notices = find("in", **settings)
    assert found == {"a": "in/x/y/a.svs"}
    assert reason in notices and notices.endswith(others[0]) and "\n" not in notices
    assert list(find(others[0])[0].values()) == others[:1]


def test_what_only_resembles_a_mask_or_an_output_is_a_slide():
    names = ["a.svs", "a_tissue.svs", "b_mask.tif", "masks/c.tif", "patches/d.tif", "e/f.svs"]
    touch(*(f"in/{name}" for name in names))
    found, notices = find("in", embeddings="in/e")
    assert (sorted(found.values()), notices) == (sorted(f"in/{name}" for name in names), "")


def test_a_mask_is_no_slide_in_a_glob_or_beside_a_list():
    touch("in/x/a.svs", "in/x/a_mask.tif", "a.tif")
    assert find("in/x/a.svs", "in/x/a_mask.tif")[0] == {"a": "in/x/a.svs"}
    assert find("in", rows="slide_id\na\n")[0] == {"a": "in/x/a.svs"}
    touch("in/x/a_tissue.tif", "in/no_mask/a-2.tif", "in/a_mask.tif.gz", "raw/x/a.vsi")
    assert list(find("in/x/a.svs", "in/x/a_tissue.tif")[0]) == ["a", "a_tissue"]
    assert sorted(find("in")[0]) == ["a", "a-2"]
    assert find("raw", rows="slide_id\na\n")[0] == {"a": "a.tif"}


def test_unreadable_namesakes_stop_no_cohort():
    touch("in/a.svs.gz", "in/a.svs.zip", "in/b.svs", "in/b.svs.gz")
    assert find("in")[0] == {"a": "in/a.svs.gz", "b": "in/b.svs"}
    assert find("in/b.svs", "in/b.svs.gz")[0] == {"b": "in/b.svs"}


@pytest.mark.parametrize(
    ("name", "problem"),
    [("a.svs.partial", "unfinished download"), ("a.ndpi.gz", "unpack"), ("a.zarr/.zattrs", "Zarr")],
)
def test_a_slide_that_is_wrapped_or_unfinished_fails_by_its_name(name, problem):
    touch(f"in/{name}", "in/a.zarr/.zgroup", "in/b.svs", "in/b.svs.gz")
    Path("in", name).write_text('{"multiscales": []}')
    found, _ = find("in")
    assert sorted(found) == ["a", "b"] and found["b"] == "in/b.svs"
    with pytest.raises(InputError, match=problem):
        read_header(found["a"])


def test_unread_formats_are_slides_and_their_data_is_not():
    touch("in/v.vsi", "in/_v_/stack1/frame.tif", "in/w.ome.zarr/0/x.tif", "in/k.KFB")
    touch("in/m.mrxs", "in/m/Slidedat.ini", "in/m/x.tif", "in/.old/z.svs", "in/lone/Slidedat.ini")
    expected = {"k": "in/k.KFB", "m": "in/m.mrxs", "v": "in/v.vsi", "w": "in/w.ome.zarr"}
    found, notices = find("in")
    assert found == expected | {"lone": "in/lone.mrxs"}
    assert "in/.old" in notices
    assert "own data folder: in/m/x.tif, and 1 more" in notices
    assert find(*expected.values(), "in/m", "in/_v_") == (expected, "")
    assert find("in", rows="slide_id\nk\nm\nv\nw\n")[0] == expected


@pytest.mark.parametrize("rows", [None, "slide_id\na\nb\n"])
def test_the_shallowest_readable_file_gets_an_id(rows):
    touch("in/1/a.svs", "in/0/old/a.svs", "in/b.vsi", "in/converted/b.ome.tif")
    found, notices = find("in", rows=rows)
    assert found == {"a": "in/1/a.svs", "b": "in/converted/b.ome.tif"}
    assert "in/b.vsi" in notices or "in/0/old/a.svs for in/1/a.svs" in notices
    assert notices.endswith("and 1 more")
    touch("in/2/a.tif")
    with pytest.raises(InputError, match=r"in/1/a\.svs (and|or) .*in/2/a\.tif"):
        find("in", rows=rows)
    with pytest.raises(InputError, match="share the id 'a'"):
        find("in/1/a.svs", "in/0/old/a.svs")


def test_a_file_counts_once_however_it_is_reached():
    touch("in/raw/a.svs", "store/s.svs")
    links = {"x/a.svs": "raw/a.svs", "raw/0.svs": "raw/a.svs", "gone": "unmounted"}
    links |= {"1.svs": "../store/s.svs", "2.svs": "../store/s.svs"}
    Path("in/x").mkdir()
    for link, target in links.items():
        Path("in", link).symlink_to(Path("in", target).absolute())
    found, notices = find("in")
    assert found == {"1": "in/1.svs", "2": "in/2.svs", "a": "in/raw/a.svs", "gone": "in/gone"}
    assert "in/raw/0.svs for in/raw/a.svs" in notices and "lead nowhere: in/gone" in notices
    assert find(rows="wsi\nin/raw/a.svs\nin/x/a.svs\n")[0] == {"a": "in/raw/a.svs"}


def test_a_subfolder_that_cannot_be_listed_is_kept_to_fail(monkeypatch):
    def scandir(path, original=os.scandir):  # No permission keeps root out.
        if str(path).endswith(("closed", "lost+found")):
            raise OSError(errno.EACCES, "Permission denied")
        return original(path)

    touch("in/a.svs", "in/x/closed/b.svs", "in/lost+found/1")
    monkeypatch.setattr(os, "scandir", scandir)
    found, notices = find("in")
    assert found == {"a": "in/a.svs", "x-closed": "in/x/closed"}
    assert "cannot be listed: in/x/closed (Permission denied)" in notices


@pytest.mark.parametrize("url", ["https://u:key@h.invalid/a.svs?key=1", "s3://b/a.svs", "gs:/b/a"])
def test_urls_are_refused_without_their_secrets(url):
    touch("b.svs")
    ways = [{"slide": (url,)}, {"manifest": url}, {"slide": ("b.svs",), "coords": url}]
    for number, rows in enumerate([f"wsi\nb.svs\n{url}\n", url, f"wsi,mask_path\nb.svs,{url}\n"]):
        Path(f"{number}.csv").write_text(rows)
        ways.append({"manifest": f"{number}.csv"})
    for settings in ways:
        with pytest.raises(InputError, match="URLs are not read") as refusal:
            gather_slides(Settings(**settings))
        assert "key" not in str(refusal.value)


@pytest.mark.parametrize("name", ["{}.dcm", "IM_{}", "{}.840.17"])
def test_a_dicom_series_is_one_slide_however_it_is_named(name):
    full, coarse, label = map(str, write_dicom("in/case", PIXELS, "2.25.7", name=name))
    Path("link.dcm").symlink_to(coarse)
    expected = {"2.25.7": full}, ""
    for arguments in (["in"], ["in/case"], [label], [coarse, full, label], ["link.dcm"]):
        assert find(*arguments) == expected
    for rows in ("case", "2.25.7", Path(label).name, f"{coarse}\n{label}"):
        assert find("in", rows=f"slide_id\n{rows}\n") == expected
    assert find(rows="in/case\n") == expected
    assert find(rows=f"sample_id,wsi\nA,{label}\n")[0] == {"A": full}
    assert find("in", rows="sample_id\ncase\n")[0] == {"case": full}
    assert files_of(label) == [Path(label), Path(full).absolute(), Path(coarse).absolute()]
    Path(shutil.copytree("in/case", "moved"), Path(full).name).rename("moved/z.dcm")
    assert find("moved")[0] == {"2.25.7": "moved/z.dcm"}


def test_a_folder_may_hold_several_series_other_dicom_and_damage():
    first, *_ = write_dicom("in", PIXELS, "2.25.1", name="a-{}.dcm")
    write_dicom("in", PIXELS, "2.25.2", name="b-{}.dcm")
    both = {"2.25.1": "in/a-full.dcm", "2.25.2": "in/b-full.dcm"}
    assert find(rows="wsi\nin\n")[0] == both
    with pytest.raises(InputError, match="may be"):
        find(rows="sample_id,wsi\nA,in\n")
    scan = pydicom.dcmread(first)
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.save_as("in/ct.dcm", enforce_file_format=True)
    cut = {f"{size}.dcm": f"in/{size}.dcm" for size in (0, 140, 180, 420)}
    for name, path in cut.items():
        Path(path).write_bytes(first.read_bytes()[: int(name[:-4])])
    found, notices = find("in")
    assert found == both | cut
    assert notices.endswith("not whole-slide images: in/ct.dcm")
    assert len(files_of(str(first))) == 3


def test_a_series_has_the_coordinates_named_after_its_folder_or_any_file(prepare):
    write_dicom("in/case", PIXELS)
    (slide,) = gather_slides(Settings(slide=("in",)))
    for number, name in enumerate(["2.25.1", "case", "label"]):
        Path(folder := f"c{number}").mkdir()
        np.save(f"{folder}/{name}.npy", [[number, 0]])
        assert find_companion(COORDINATES, folder, slide) == f"{folder}/{name}.npy"
    assert prepare(slide.path, id=slide.id, coords="c2", embeddings="e").coords.tolist() == [[2, 0]]
    write_dicom("in/other", PIXELS, "2.25.2")
    with pytest.raises(InputError, match=r"label\.npy matches both"):
        find("in", coords="c2")


def test_all_the_files_of_a_slide_are_listed():
    write_mrxs("store/m.mrxs", PIXELS)
    Path("renamed.mrxs").symlink_to("store/m.mrxs")
    for path in ("store/m.mrxs", "renamed.mrxs"):
        named, *data = files_of(path)
        assert named == Path(path)
        assert [file.resolve() for file in data] == sorted(Path("store/m").resolve().iterdir())
    touch("h/0.jpg", "h/1.jpg", "h/map.jpg", "h/other.jpg")
    keys = "ImageFile=0.jpg\r\nImageFile(1,0)=1.jpg\r\nMapFile=map.jpg\r\nReference=other.jpg"
    for name in ("h/a.vms", "h/a.vmu"):
        Path(name).write_text(f"[Virtual Microscope Specimen]\r\n{keys}")
        assert files_of(name) == list(map(Path, [name, "h/0.jpg", "h/1.jpg", "h/map.jpg"]))
    Path("loop.mrxs").symlink_to("loop.mrxs")
    Path("bad.vms").write_bytes(b"\xff\0=")
    for path in ("loop.mrxs", "bad.vms", "gone.vms", "gone.dcm", "a\0.mrxs", "h"):
        assert files_of(path) == [Path(path)]

"""`--like`: the tools' layouts, and their features as OpenSlide and Pillow give them."""

import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import other_tools
import pytest
import tifffile
import torch
from other_tools import features_of, stamps_features, stamps_tiles, write_hdf5

from wsiprof.engine.checks.precision import cosines
from wsiprof.engine.execution.preprocess import Preprocessor
from wsiprof.engine.loading.worker import ReaderMaker
from wsiprof.engine.outputs.folder import EmbeddingsFolder
from wsiprof.engine.outputs.layouts import LAYOUTS
from wsiprof.errors import InputError
from wsiprof.events.facts import Transform
from wsiprof.per_model import per_model
from wsiprof.presets import IMAGENET, Normalisation
from wsiprof.record.preflight import plan_run
from wsiprof.settings import Settings

from support import read_embeddings, record, run_cli, stained, write_slide

DOTS = "--model", "other_tools:Dots", "--precision", "fp32", "--workers", 0
CLAMS = {"patch_size": 128, "patch_level": 1, "save_path": "patches"}
TRIDENTS = {"patch_size": 256, "level0_magnification": 40, "target_magnification": 20.0}


@pytest.fixture(autouse=True)
def _models_are_importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(other_tools.__file__).parent), prepend=":")


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """At 40x by TRIDENT's bands, with a level whose downsample is a little over 4."""
    path = tmp_path_factory.mktemp("scans") / "scan.tiff"
    return write_slide(path, stained(1403, 1102), mpp=0.227, downsamples=(1, 4))


def assert_same(ours, theirs):
    assert ours.shape == theirs.shape and cosines(ours, theirs).min() > 0.99999


def planned(scan, **settings):
    return plan_run(Settings(slide=(str(scan),), **settings), None)[2].settings


def test_two_models_save_as_trident_does_and_each_resumes_alone(scan):
    flags = ["--slide", scan, "--like", "trident", *DOTS, "--embeddings", "job", "--resume"]
    flags += ["--also-model", "other_tools:Larger", "--output-key", "dots"]
    first = record("s.json", *flags).summary
    home = Path("job/20x_256px_0px_overlap")
    dots, larger = (home / f"features_other_tools_{name}/scan.h5" for name in ("Dots", "Larger"))
    features, coords, _ = read_embeddings(dots)
    assert coords.tolist() == [[x, y] for y in (0, 512, 1024) for x in (0, 512, 1024)]
    assert_same(features, features_of(scan, coords, 512, via=256))
    halves = Normalisation((0.5,) * 3, (0.5,) * 3)
    expected = features_of(scan, coords, 512, via=256, to=288, crop=288, stats=halves)
    assert_same(read_embeddings(larger)[0], expected)
    stated = TRIDENTS | {"patch_size_level0": 512, "overlap": 0, "name": "scan"}
    stated |= {"savetodir": str(home), "level0_width": 1403, "level0_height": 1102}
    with h5py.File(dots) as file, h5py.File(home / "patches/scan_patches.h5") as patches:
        assert dict(file["coords"].attrs) == dict(patches["coords"].attrs) == stated
        assert file["coords"].dtype == np.int64 and (patches["coords"][:] == coords).all()
        named = {"name": "scan", "savetodir": str(dots.parent), "encoder": "other_tools_Dots"}
        assert dict(file["features"].attrs) == named
    assert [row["tiles"] for row in first["models"]] == [len(coords)] * 2

    kept = dots, home / "patches/scan_patches.h5"
    saved_at = [path.stat().st_mtime_ns for path in kept]
    larger.write_bytes(b"what a killed TRIDENT left"), (lock := Path(f"{larger}.lock")).touch()
    again = record("s.json", *flags).summary
    assert [row["tiles"] for row in again["models"]] == [0, len(coords)]
    assert [path.stat().st_mtime_ns for path in kept] == saved_at and not lock.exists()
    assert_same(read_embeddings(larger)[0], expected)


def test_a_folder_that_clam_half_filled_is_finished_once_it_passes_the_check(scan):
    coords = np.array([[2, 1], [517, 6], [1100, 801]])
    features = features_of(scan, coords, 128, level=1)
    Path("slides").mkdir(), Path("out/pt_files").mkdir(parents=True)
    for name in ("done", "killed", "new"):
        shutil.copy(scan, f"slides/{name}.tiff")
        write_hdf5(f"patches/{name}.h5", CLAMS, coords=coords)
    torch.save(torch.from_numpy(features), "out/pt_files/done.pt")
    write_hdf5("out/h5_files/killed.h5", features=features[:1], coords=coords[:1])
    flags = ["--slide", "slides", "--coords", "patches", "--like", "clam", *DOTS]
    flags += ["--embeddings", "out", "--resume"]

    bicubic = features_of(scan, coords, 128, level=1, method="bicubic")
    write_hdf5("out/h5_files/done.h5", features=bicubic, coords=coords)
    before = sorted(Path("out").rglob("*"))
    refused = run_cli("record", *flags)
    assert refused.returncode == 1 and "--interpolation bicubic" in refused.stderr
    assert sorted(Path("out").rglob("*")) == before

    write_hdf5("out/h5_files/done.h5", features=features, coords=coords)
    theirs = Path("out/h5_files/done.h5").read_bytes()
    summary = record("s.json", *flags).summary
    assert (summary["cohort"]["done"], summary["cohort"]["skipped"]) == (2, 1)
    assert summary["checks"][0]["least_cosine"] > 0.99999
    assert Path("out/h5_files/done.h5").read_bytes() == theirs
    assert len(read_embeddings("out/replaced/h5_files/killed.h5")[0]) == 1
    for name in ("killed", "new"):
        saved, places, _ = read_embeddings(f"out/h5_files/{name}.h5")
        assert_same(saved, features)
        assert (saved.dtype, places.dtype, places.tolist()) == ("f4", "i4", coords.tolist())
        assert torch.equal(torch.load(f"out/pt_files/{name}.pt"), torch.from_numpy(saved))


def test_stamp_gets_half_precision_and_micrometres(scan):
    flags = ["--slide", scan, "--like", "stamp", "--mpp", 0.5, *DOTS, "--embeddings", "out"]
    record("s.json", *flags)
    with h5py.File("out/scan.h5") as file:
        feats, microns, stated = file["feats"][:], file["coords"][:], dict(file.attrs)
    assert (feats.dtype, microns.dtype) == (np.float16, np.float32)
    wanted = {"unit": "um", "tile_size_um": 112, "tile_size_px": 224, "feat_type": "tile"}
    assert wanted.items() <= stated.items() and "tile_size" not in stated
    coords = np.rint(microns / 0.227).astype(int)
    assert coords[:2].tolist() == [[0, 0], [494, 0]]
    assert_same(feats, stamps_features(scan, coords, 494))


@pytest.mark.parametrize(
    ("extent", "size", "kind", "reader", "used"),
    [
        (520, 224, "gap", "blocks", "blocks"),
        (520, 224, "gap", "openslide", "openslide"),
        (520, 224, "alpha", "blocks", "openslide"),
        (520, 530, "gap", "blocks", "openslide"),
        (510, 224, "gap", "blocks", "openslide"),
        (223, 224, "gap", "blocks", "openslide"),
        (224, 224, "gap", "blocks", "blocks"),
    ],
)
def test_stamps_tiles_are_its_own_at_edges_gaps_and_seams(
    prepare, extent, size, kind, reader, used
):
    pixels = stained(1100, 1100)
    if kind == "alpha":
        pixels = np.dstack([pixels, np.full((1100, 1100), 255, np.uint8)])
        pixels[100:200, 600:700] = 0
        write_slide("a.tiff", pixels, mpp=1, compression="zlib", extrasamples=[1])
    else:
        with tifffile.TiffFile(write_slide("a.tiff", pixels, mpp=1), mode="r+b") as file:
            counts = file.pages[0].tags["TileByteCounts"]
            counts.overwrite([count * (n != 3) for n, count in enumerate(counts.value)])
    scale = {"slide_mpp": 1, "mpp": (extent - 0.5) / size, "patch_size": size}
    slide = prepare("a.tiff", size, like="stamp", reader=reader, **scale)
    plan = slide.plan
    buffers = [np.ones((len(rows), plan.size, plan.size, 3), np.uint8) for rows in plan.batches]
    # Backwards, since workers may end their jobs in any order.
    for number in reversed(range(len(plan.job_batches))):
        job, own = plan.job(number), [buffers[each] for each in plan.job_batches[number]]
        assert not ReaderMaker()(job.source).read(job, own).failed
    transform = Transform(size=size, as_pillow=True, via=size, **vars(IMAGENET))
    preprocess = Preprocessor(transform, torch.device("cpu"), torch.float32, torch.channels_last)
    ours = preprocess.shrink(torch.from_numpy(np.concatenate(buffers))).numpy().astype(int)
    theirs = stamps_tiles("a.tiff", slide.coords[np.concatenate(plan.batches)], extent, size)
    assert slide.facts.reader == used and slide.coords.max() + extent > 1100
    assert abs(ours - theirs).max() <= 1  # Without the GPU's kernel, a half may round otherwise.


@pytest.mark.parametrize(
    ("settings", "level", "size"),
    [
        ({"mag": 20, "patch_size": 256}, 0, 564),
        ({"mag": 10, "patch_size": 100}, 1, 110),
        ({"mag": 20, "patch_size": 256, "like": "trident"}, 0, 512),
        ({"mag": 10, "patch_size": 128, "like": "trident"}, 1, 128),
        ({"mag": 80, "patch_size": 128, "like": "trident"}, 0, 64),
        ({"mpp": 2, "patch_size": 64, "like": "stamp"}, 0, 564),
    ],
)
def test_each_tool_has_its_own_level_and_size(prepare, scan, settings, level, size):
    facts = prepare(scan, 224, **settings).facts
    assert (facts.level, facts.read_size) == (level, size)


@pytest.mark.parametrize("reader", ["blocks", "openslide"])
@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_unscanned_pixels_are_black_for_the_tools(prepare, reader, compression):
    write_slide("a.tiff", stained(300, 300), compression=compression)
    write_hdf5("a.h5", {"patch_size": 128, "patch_level": 0}, coords=[[250, 250]])
    for like, fill in (("clam", 0), (None, 255)):
        plan = prepare("a.tiff", coords="a.h5", like=like, reader=reader).plan
        tile = np.ones((1, 128, 128, 3), np.uint8)
        for job in map(plan.job, range(len(plan.job_batches))):
            ReaderMaker()(job.source).read(job, [tile])
        assert {*tile[0, 50:].flat, *tile[0, :, 50:].flat} == {fill}


def test_like_fills_in_the_makers_size_and_the_tools_names_and_folders(scan):
    def folders(**settings):
        return [each.embeddings for each in per_model(planned(scan, embeddings="o", **settings))]

    assert folders(like="trident", model="conch_v15") == [
        "o/20x_512px_0px_overlap/features_conch_v15"
    ]
    assert folders(
        like="trident", model="uni", also_model=("resnet50",), mag=2.5, overlap=0.25
    ) == [
        "o/2.5x_256px_64px_overlap/features_uni_v1",
        "o/2.5x_256px_64px_overlap/features_resnet50",
    ]
    assert folders(model="uni", also_model=("hf-hub:a/b",)) == ["o/uni", "o/hf-hub_a_b"]
    clam = planned(scan, like="clam")
    assert (clam.model, clam.level, clam.patch_size) == ("clam-resnet50", 0, 256)
    assert planned(scan, model="uni").patch_size is None
    write_hdf5("o/mine/patches/scan_patches.h5", TRIDENTS | {"patch_size": 64}, coords=[[0, 0]])
    assert folders(like="trident", model="uni", coords="o/mine/patches") == [
        "o/mine/features_uni_v1"
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"like": "trident", "model": "uni", "also_model": ("virchow2",)},
            "uni 256 px, virchow2 224",
        ),
        ({"model": "uni", "also_model": ("uni",)}, "named twice"),
        ({"also_model": ("uni=missing.pt",)}, "no weights file missing.pt"),
        ({"mag": 20, "mpp": 0.5}, "give only one"),
        ({"like": "trident", "level": 0}, "not --level"),
        ({"check_against": "."}, "no HDF5 file of features"),
    ],
)
def test_what_cannot_be_done_is_refused_at_once(scan, settings, words):
    with pytest.raises(InputError, match=words):
        planned(scan, **settings)


def test_a_tensor_with_no_hdf5_file_is_never_replaced_unasked(scan):
    Path("out/pt_files").mkdir(parents=True), Path("out/pt_files/scan.pt").touch()
    for resume, words in ((False, "exists"), (True, "cannot be checked")):
        with pytest.raises(InputError, match=words):
            planned(scan, like="clam", embeddings="out", resume=resume)


def test_clams_files_need_the_check_even_without_their_tensors(scan):
    write_hdf5("out/h5_files/scan.h5", features=np.ones((1, 4)), coords=[[0, 0]])
    settings = Settings(slide=(str(scan),), like="clam", embeddings="out", resume=True)
    with pytest.raises(InputError, match="patches as --coords"):
        plan_run(settings, None)
    write_hdf5("patches/scan.h5", CLAMS, coords=[[0, 0]])
    settings = replace(settings, coords="patches", embeddings="out/h5_files")
    assert [file.path for file in plan_run(settings, None)[2].to_check] == ["out/h5_files/scan.h5"]
    with pytest.raises(InputError, match="has not been checked"):
        EmbeddingsFolder("out", LAYOUTS["clam"], {"--model": "uni"})
    EmbeddingsFolder("out", LAYOUTS["clam"], {"--model": "uni"}, passed_check=True).close()
    EmbeddingsFolder("out", LAYOUTS["clam"], {"--model": "uni"}).close()
    with pytest.raises(InputError, match="has not been checked"):
        EmbeddingsFolder("out", LAYOUTS["clam"], {"--model": "virchow"})


def test_a_tools_coordinates_say_that_like_exists_and_must_suit_the_run(prepare, scan):
    write_hdf5("scan.h5", TRIDENTS | {"extra": "kept"}, coords=[[0, 0]])
    slide = prepare(scan, coords="scan.h5", mag=20)
    assert "--like trident" in slide.notices[0] and slide.stated["extra"] == "kept"
    for settings, words in (({"mag": 10}, "at 20x, not 10x"), ({"patch_size": 512}, "not 512")):
        with pytest.raises(InputError, match=words):
            prepare(scan, coords="scan.h5", **settings)

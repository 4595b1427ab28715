"""A file under its final name is whole, finite, current, and made like its neighbours."""

import json
import resource
import shutil
from dataclasses import fields
from pathlib import Path

import h5py
import numpy as np
import pytest

from wsiprof import events as ev
from wsiprof.analysis.report.cohort import slide_rows
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.engine.outputs.folder import EmbeddingsFolder
from wsiprof.engine.outputs.hdf5 import Hdf5Layout
from wsiprof.engine.planning.planner import Planner
from wsiprof.engine.slides.open import file_fingerprint
from wsiprof.errors import InputError, RunError
from wsiprof.record.preflight import plan_run
from wsiprof.settings import Role, Settings, flag_of, settings_with

from in_process import Means, embed, saved
from support import ROOT, corrupt_block, read_embeddings, stained, write_slide
from vendor_slides import write_dicom, write_mrxs

FIRST_RELEASE = ROOT / "tests/sessions/embeddings-0.1.h5"


@pytest.fixture(autouse=True)
def _slides():
    """Of 8 tiles each."""
    Path("slides").mkdir()
    for seed, name in enumerate("ab"):
        write_slide(f"slides/{name}.tiff", stained(256, 128, seed))


def as_first_release(path, features=None, **attributes):
    """Leaves only what version 0.1 recorded."""
    with h5py.File(FIRST_RELEASE) as old, h5py.File(path, "r+") as file:
        for name in set(file.attrs) - set(old.attrs):
            del file.attrs[name]
        for name in ("tiling", "inputs"):
            now = json.loads(file.attrs[name])
            file.attrs[name] = json.dumps(
                {key: now.get(key) for key in json.loads(old.attrs[name])}
            )
        file.attrs.update(attributes)
        if features is not None:
            file["features"][0] = features


def test_a_file_records_its_true_spacing_and_every_setting_that_shapes_it():
    write_slide(
        "c.svs", stained(256, 128), mpp=None, description="Aperio Image Library\n|AppMag = 40"
    )
    embed("c.svs")
    features, _, attributes = read_embeddings("out/c.h5")
    assert (len(features), attributes["mpp"], attributes["slide_mpp"]) == (2, 0.5, 0.25)
    assert attributes["slide_mpp_source"] == "objective power"
    recipe = Hdf5Layout().read_labels(Path("out/c.h5")).recipe
    # --mag is recorded as the --mpp that it stands for.
    assert set(map(flag_of, settings_with(Role.MODEL | Role.TILES))) - set(recipe) == {"--mag"}
    with_no_role = {each.name for each in fields(Settings)} - set(settings_with(~Role(0)))
    assert with_no_role == {
        *("loop", "device", "batch_size", "workers", "prefetch", "reader", "supertile", "stage"),
        *("openslide_cache", "serial_copy", "embeddings", "stacks", "kernel_trace", "cache_policy"),
        "decode",
    }


def test_a_slide_with_no_spacing_fails_until_a_fallback_is_given():
    write_slide("slides/c.tiff", stained(256, 128), mpp=None)
    ran = embed("slides")
    assert (ran.statuses["c"], saved()) == ("failed", ["a.h5", "b.h5"])
    ran = embed("slides", resume=True, fallback_mpp=0.25)
    assert ran.statuses == {"a": "skipped", "b": "skipped", "c": "done"}
    assert len(read_embeddings("out/c.h5")[0]) == 2


def test_a_slide_with_no_tiles_gets_an_empty_file_and_is_counted():
    write_slide("slides/blank.tiff", np.full((128, 128, 3), 240, np.uint8))
    cohort = embed("slides").summary.cohort
    assert (cohort.done, cohort.empty) == (3, 1)
    assert [part.shape for part in read_embeddings("out/blank.h5")[:2]] == [(0, 3), (0, 2)]
    assert embed("slides", resume=True).summary.cohort.skipped == 3


def test_an_overflow_fails_its_slide_and_a_higher_precision_then_resumes(monkeypatch):
    write_slide("slides/c.tiff", stained(256, 128) + np.uint8([0, 80, 0]))
    # The others' green is under 0.5, and fp16 ends at 65,504.
    monkeypatch.setattr(Means, "finish", lambda _, means: means[:, 1:2] * 256 * 500)
    ran = embed("slides", precision="fp16")
    assert (ran.statuses, saved()) == ({"a": "done", "b": "done", "c": "failed"}, ["a.h5", "b.h5"])
    assert "--resume --precision fp32" in ran.summary.failures[0]
    assert (ran.summary.slides, ran.summary.cohort.done, ran.summary.cohort.left) == (3, 2, 0)
    assert embed("slides", precision="fp32", resume=True).statuses == {"c": "done"}
    assert np.isfinite(read_embeddings("out/c.h5")[0]).all()
    assert embed("slides", precision="fp16", resume=True).summary.cohort.skipped == 3


def test_a_file_that_is_cut_short_never_replaces_a_whole_one():
    embed("slides/a.tiff")
    whole = Path("out/a.h5").read_bytes()
    ran = embed("slides/a.tiff", max_tiles=3, force=True, overlap=0.5)
    assert (saved(), ran.summary.embeddings) == (["a.h5", "partial/a.h5"], ["out/partial/a.h5"])
    assert Path("out/a.h5").read_bytes() == whole
    embed("slides/b.tiff", duration=0.001, batch_size=1)
    assert "partial/b.h5" in saved()
    embed("slides", resume=True)
    assert saved() == ["a.h5", "b.h5", "partial/a.h5"]


def test_a_slide_that_is_replaced_while_it_is_read_is_not_saved():
    def replace_it(event):
        if isinstance(event, ev.Batch) and event.index == 0:
            Path("slides/b.tiff").replace("slides/a.tiff")

    ran = embed("slides/a.tiff", batch_size=2, watch=replace_it)
    assert (ran.statuses, saved()) == ({"a": "failed"}, [])


def test_a_rescan_that_changes_only_a_data_folder_is_not_skipped():
    write_mrxs("m.mrxs", stained(256, 128))
    embed("m.mrxs")
    write_mrxs("rescan/m.mrxs", stained(256, 128, seed=5))
    shutil.copytree("rescan/m", "m", dirs_exist_ok=True)
    ran = embed("m.mrxs", resume=True)
    assert ran.statuses == {"m": "failed"}
    assert "made from another file" in ran.summary.failures[0]


@pytest.mark.parametrize("resume", [False, True])
def test_unlike_files_are_refused(resume, monkeypatch):
    embed("slides/a.tiff")
    before = Path("out/a.h5").read_bytes()

    def refusal(**settings):
        with pytest.raises(InputError, match="made differently") as error:
            embed("slides/b.tiff", resume=resume, force=True, **settings)
        return str(error.value)

    message = refusal(mpp=1.0)
    assert "--mpp was 0.5 and is now 1.0" in message and "the folder with --mpp 0.5," in message
    assert ("--force cannot replace it" in message) == (not resume)
    assert "with --precision fp32" in refusal(precision="bf16")
    with monkeypatch.context() as patch:
        patch.setitem(Means.pretrained_cfg, "std", (2, 2, 2))
        assert "the normalisation was" in refusal()
    monkeypatch.setattr(Means, "finish", lambda _, means: means[:, :2])
    assert "width was 3 and is now 2" in refusal()
    assert ([*Path("out").iterdir()], Path("out/a.h5").read_bytes()) == ([Path("out/a.h5")], before)


def test_other_tiling_is_refused_before_the_model_is_loaded():
    embed("slides/a.tiff")
    settings = Settings(slide=("slides",), embeddings="out", resume=True, min_tissue=0)
    with pytest.raises(InputError, match=r"--min-tissue was 0\.1 and is now 0"):
        plan_run(settings, None)


def test_force_leaves_no_mixture_even_if_a_slide_fails():
    embed("slides")
    Path("slides/b.tiff").write_text("damaged")
    embed("slides", mpp=1.0, force=True)
    assert (saved(), len(read_embeddings("out/a.h5")[0])) == (["a.h5", "outdated/b.h5"], 2)


def test_another_programs_features_are_not_added_to():
    Path("out").mkdir()
    with h5py.File("out/theirs.h5", "w") as file:
        file["features"] = np.ones((2, 3))
    with pytest.raises(InputError, match="another program wrote it"):
        embed("slides")
    Path("out/theirs.h5").rename("out/a.h5")
    with pytest.raises(InputError, match="another program wrote it"):
        embed("slides", resume=True)


def test_two_runs_at_once_must_agree():
    first = EmbeddingsFolder("out", Hdf5Layout(), {"--mpp": 0.5})
    EmbeddingsFolder("out", Hdf5Layout(), {"--mpp": 0.5}).close()
    with pytest.raises(InputError, match="another run or lane is writing unlike"):
        EmbeddingsFolder("out", Hdf5Layout(), {"--mpp": 1.0})
    first.close()
    EmbeddingsFolder("out", Hdf5Layout(), {"--mpp": 1.0}).close()


def test_a_run_does_not_replace_a_namesake_that_another_has_just_saved():
    embed("slides/b.tiff", embeddings="other")

    def save_namesake(event):
        if isinstance(event, ev.SlideOpened):
            shutil.copy("other/b.h5", "out/a.h5")

    assert embed("slides/a.tiff", watch=save_namesake).statuses == {"a": "failed"}
    assert Path("out/a.h5").read_bytes() == Path("other/b.h5").read_bytes()


def test_a_slide_is_done_only_once_its_file_is_saved():
    run, *_ = plan_run(Settings(slide=("slides",), embeddings="out"), None)
    timeline, room = Timeline(run), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(event):
        timeline.add(event)
        if isinstance(event, ev.Phase) and event.name == "steady":
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, room[1]))

    try:
        with pytest.raises(RunError, match="File too large"):
            embed("slides/a.tiff", watch=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, room)
    assert [(row.tiles, row.status) for row in slide_rows(timeline)] == [(8, "unfinished")]


def test_a_file_of_the_first_release_says_how_it_was_made():
    labels = Hdf5Layout().read_labels(FIRST_RELEASE)
    assert (labels.vouched, labels.complete, labels.geometry) == (False, True, (0, 64))
    assert {"--mpp": 0.5, "--crop": 1, "--tile-size": 64}.items() <= labels.recipe.items()


def test_the_first_releases_faulty_files_are_redone_and_its_sound_ones_kept():
    for name in ("nan", "short"):
        shutil.copy("slides/a.tiff", f"slides/{name}.tiff")
    for name, about in {"forty": "|AppMag = 40", "twenty": "|AppMag = 20", "none": "|"}.items():
        text = f"Aperio Image Library\n{about}"
        write_slide(f"slides/{name}.svs", stained(256, 128), mpp=None, description=text)
    embed("slides", level=0)
    tiling = {"--level": None, "--mpp": 0.5, "--overlap": 0.0, "--min-tissue": 0.1}
    for path in Path("out").iterdir():
        as_first_release(path, np.nan if path.stem == "nan" else None, tiling=json.dumps(tiling))
    as_first_release("out/short.h5", complete=False, tiling=json.dumps(tiling))
    # Another rule for tissue gave it other tiles.
    as_first_release("out/b.h5", coords_sha256="0", tiling=json.dumps(tiling))
    kept = {name: Path(f"out/{name}.h5").read_bytes() for name in ("a", "b", "twenty")}

    ran = embed("slides", resume=True)
    redone = dict.fromkeys(("nan", "short", "forty"), "done")
    assert ran.statuses == dict.fromkeys(kept, "skipped") | redone | {"none": "failed"}
    assert {name: Path(f"out/{name}.h5").read_bytes() for name in kept} == kept
    assert saved() == sorted([*(f"{name}.h5" for name in (*kept, *redone)), "outdated/none.h5"])
    assert len(read_embeddings("out/forty.h5")[0]) == 2
    assert embed("slides", resume=True).statuses == {"none": "failed"}  # None is reviewed twice.


def test_the_first_releases_overflow_can_be_resumed_in_a_higher_precision():
    embed("slides", precision="fp16")
    as_first_release("out/a.h5")
    with pytest.raises(InputError, match="--precision was fp16"):
        embed("slides", precision="fp32", resume=True)
    as_first_release("out/b.h5", np.inf)
    assert embed("slides", precision="fp32", resume=True).statuses == {"a": "skipped", "b": "done"}


def test_a_file_with_no_record_of_its_tiling_is_judged_by_its_tiles():
    embed("slides")
    as_first_release("out/a.h5"), as_first_release("out/b.h5", coords_sha256="0")
    for name in "ab":
        with h5py.File(f"out/{name}.h5", "r+") as file:
            for attribute in ("complete", "tiling", "inputs"):
                del file.attrs[attribute]
    assert embed("slides/a.tiff", resume=True, mpp=1.0).statuses == {"a": "failed"}
    assert embed("slides", resume=True).statuses == {"a": "skipped", "b": "done"}


def test_the_first_releases_doubles_of_a_dicom_series_give_way_to_one_file():
    for part in write_dicom("case", stained(256, 128)):
        embed(part, embeddings=part.stem)
        named = file_fingerprint(str(part), part.stat().st_size)
        as_first_release(f"{part.stem}/2.25.1.h5", slide_fingerprint=named)
        Path("out").mkdir(exist_ok=True)
        Path(part.stem, "2.25.1.h5").rename(f"out/{part.stem}.h5")
    embed("case", max_tiles=1)
    assert "full.h5" in saved()
    assert embed("case", resume=True).statuses == {"2.25.1": "done"}
    assert saved() == ["2.25.1.h5", *(f"outdated/{n}.h5" for n in ("coarse", "full", "label"))]


def test_a_folder_made_without_a_crop_names_the_flags_that_continue_it():
    embed("slides/a.tiff")
    as_first_release("out/a.h5")
    with pytest.raises(InputError, match="--crop 1") as error:
        embed("slides", resume=True, crop=0.875, interpolation="bicubic")
    assert "--interpolation bilinear" in str(error.value)
    ran = embed("slides", resume=True, crop=1, interpolation="bilinear")
    assert ran.statuses == {"a": "skipped", "b": "done"}


def test_a_sound_file_of_any_part_of_a_dicom_series_is_kept():
    _, coarse, _ = write_dicom("case", stained(256, 128))
    embed(coarse)
    named = file_fingerprint(str(coarse), coarse.stat().st_size)
    as_first_release("out/2.25.1.h5", slide_fingerprint=named)
    assert embed(coarse, resume=True).statuses == {"2.25.1": "skipped"}


def test_the_first_releases_file_of_a_preview_is_set_aside():
    embed("slides")
    as_first_release("out/a.h5")
    Path("slides/a.tiff").rename("slides/a.vsi")
    assert embed("slides", resume=True).statuses == {"a": "failed"}
    assert saved() == ["b.h5", "outdated/a.h5"]


def test_a_finished_slide_needs_its_fallback_no_more():
    write_slide("c.tiff", stained(256, 128), mpp=None)
    embed("c.tiff", fallback_mpp=0.25)
    assert embed("c.tiff", resume=True).statuses == {"c": "skipped"}


def test_a_folder_that_is_a_mixture_already_names_the_files_to_move():
    embed("slides/a.tiff"), embed("slides/b.tiff", mpp=1.0, embeddings="other")
    Path("other/b.h5").rename("out/b.h5")
    with pytest.raises(InputError, match=r"a mixture, so move away the 1 of the 2 .*\(b.h5\)"):
        embed("slides", resume=True)


def test_a_forced_run_that_may_stop_early_moves_no_file():
    embed("slides")
    with pytest.raises(InputError, match="may not replace them all"):
        embed("slides", mpp=1.0, force=True, max_tiles=3)
    assert saved() == ["a.h5", "b.h5"]


def test_coordinates_of_another_scale_fail_their_slide():
    write_slide("slides/c.tiff", stained(256, 128), mpp=0.25)
    write_slide("slides/d.tiff", stained(256, 128), mpp=0.25)
    Path("coords").mkdir()
    for name, size in {"a": 64, "b": 128, "c": 128, "d": 64}.items():
        with h5py.File(f"coords/{name}.h5", "w") as file:
            file["coords"] = [[0, 0]]
            file["coords"].attrs.update(patch_level=0, patch_size=size)
    embed("slides/a.tiff", coords="coords")
    ran = embed("slides", coords="coords", resume=True, overlap=0.5)
    assert ran.statuses == {"b": "failed", "c": "done", "d": "done"}
    assert "tiles of 1 µm/px, and out/a.h5 has 0.5" in ran.summary.failures[0]
    assert any("d has coordinates for tiles of 0.25" in line for line in ran.summary.notices)

    def save_meanwhile(event):
        if isinstance(event, ev.SlideOpened):
            shutil.copy("out/a.h5", "fresh")

    ran = embed("slides/b.tiff", coords="coords", embeddings="fresh", watch=save_meanwhile)
    assert ran.statuses == {"b": "failed"}


def test_damage_in_a_small_level_puts_no_glass_into_a_file():
    pixels = np.full((1024, 1024, 3), 240, np.uint8)
    pixels[:256, :256] = stained(256, 256)
    for name in ("sound", "damaged"):
        write_slide(f"{name}.tiff", pixels, 64, downsamples=(1, 4))
    corrupt_block("damaged.tiff", 15, page=1)
    embed("sound.tiff", "damaged.tiff")
    sound, damaged = (read_embeddings(f"out/{name}.h5")[1] for name in ("sound", "damaged"))
    assert len(sound) == 16 and np.array_equal(damaged, sound)


@pytest.mark.parametrize("resume", [False, True])
def test_tiling_overlaps_the_models_load_unless_it_may_set_files_aside(monkeypatch, resume):
    seen, ask = [], Planner.ask
    monkeypatch.setattr(Planner, "ask", lambda *given: (seen.append("asked"), ask(*given)))
    embed(
        "slides", tile_size=64, resume=resume, watch=lambda e: seen.append(getattr(e, "name", ""))
    )
    assert (seen.index("asked") < seen.index("model_load")) != resume

import json
import os
import subprocess
import sys

import jsonschema
import pytest
import tifffile

import wsiprof
from wsiprof.events import Batch
from wsiprof.sessions.schema import session_schema

from scripted import Script
from support import ROOT, record, run_cli, shared_slide, stained, write_slide


@pytest.fixture(scope="module")
def recorded(slide, tmp_path_factory):
    out = tmp_path_factory.mktemp("recorded") / "s.json"
    record(out, "--slide", slide, "--model", "test_resnet", "--weights", "random")
    return out


def test_a_session_matches_the_published_schema(recorded):
    published = json.loads((ROOT / "docs/session.schema.json").read_text())
    assert published == session_schema(), "run `make schema`"
    session = json.loads(recorded.read_text())
    jsonschema.validate(session, published)
    next(event for event in session["events"] if event["kind"] == "batch")["tiles"] = "many"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(session, published)


def test_a_session_says_what_ran_and_where(recorded):
    run = wsiprof.load(recorded).run
    assert run["wsiprof_version"] == wsiprof.__version__
    assert run["machine"]["usable_cores"] <= len(os.sched_getaffinity(0))
    assert run["machine"]["libraries"]["torch"]
    assert run["engine"]["transform"]["size"] == run["slides"][0]["read_size"] == 160
    hashes = run["slides"][0]["fingerprint"], run["slides"][0]["coords_sha256"]
    assert {len(digest) for digest in (*hashes, run["engine"]["weights"]["sha256"])} == {64}


def test_the_report_agrees_with_the_raw_events(recorded):
    summary = json.loads(run_cli("report", recorded, "--json").stdout)
    assert summary == wsiprof.load(recorded).summary
    batches = [event for event in wsiprof.load(recorded).events() if isinstance(event, Batch)]
    wall = batches[-1].t - batches[0].start
    assert summary["tiles"] == sum(batch.tiles for batch in batches) == 13 * 10
    assert summary["tiles_per_second"] == pytest.approx(summary["tiles"] / wall * 1e9)
    assert summary["forward_fraction"] == pytest.approx(sum(b.forward_ns for b in batches) / wall)
    assert "random weights" in run_cli("report", recorded).stdout


@pytest.mark.parametrize("arguments", [["--help"], ["record", "--help"], ["report", "SESSION"]])
def test_light_commands_import_nothing_heavy(recorded, arguments):
    arguments = [recorded if argument == "SESSION" else argument for argument in arguments]
    done = run_cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "cyclopts" in imported
    assert not imported & {"torch", "timm", "openslide", "textual"}


def test_large_blocks_are_named_as_the_cause_and_the_fast_reader_avoids_it(tmp_path):
    path = write_slide(tmp_path / "big.tiff", stained(4096, 4096), block=4096)
    flags = ["--slide", path, "--model", "none", "--workers", 1]
    slow = record("slow.json", *flags, "--reader", "openslide", "--max-tiles", 6).summary
    assert slow["read_amplification"] == pytest.approx(4096**2 / 224**2)
    assert slow["read_amplification_estimated"]
    assert slow["stages"]["decode"] is None
    assert record("fast.json", *flags).summary["read_amplification"] < 1.5
    cached = record("cached.json", *flags, "--openslide-cache", "1GiB").summary
    assert cached["read_amplification"] < 1.5
    doctor = run_cli("doctor", "--slide", path).stdout
    assert "blocks 4096x4096 px" in doctor
    assert "read amplification 334x" in doctor
    assert "Each 224 px tile decodes a whole 4096 px block" in doctor


def test_duration_and_max_tiles_end_a_run_as_complete(slide):
    flags = ["--slide", slide, "--model", "none"]
    looped = record("a.json", *flags, "--loop", "--duration", 1).summary
    assert looped["status"] == "complete"
    assert looped["tiles"] > 63
    assert looped["phases"]["steady"] >= 1
    one_block = record("c.json", *flags, "--max-tiles", 1, "--loop", "--duration", 0.3).summary
    assert one_block["read_amplification"] == pytest.approx(256**2 / 224**2)
    assert record("b.json", *flags, "--max-tiles", 10).summary["tiles"] == 10


def test_slides_read_at_different_sizes_share_one_run(tmp_path):
    for number, mpp in enumerate([0.5, 0.25, 0.5, 0.125]):
        write_slide(tmp_path / f"{number}.TIFF", stained(1792, 896), mpp=mpp)
    flags = ["--model", "none", "--batch-size", 3, "--prefetch", 1]
    assert record("s.json", "--slide", tmp_path, *flags).summary["tiles"] == 32 + 8 + 32 + 2


def test_a_slide_with_no_spacing_is_read_at_level_0_with_a_notice(tmp_path):
    path = write_slide(tmp_path / "[red]x&y.tiff", stained(448, 448), mpp=None)
    done = run_cli("record", "--slide", path, "--model", "none")
    assert done.returncode == 0
    assert "notice: [red]x&y.tiff states no spacing, so level 0 is read" in done.stderr
    assert "[red]x&y.tiff: 4 tiles" in done.stdout
    assert len(list(tmp_path.glob("wsiprof-*.json"))) == 1


@pytest.mark.parametrize(
    ("name", "tiles"),
    [("aperio_tiny_16px.svs", 0), ("test3-TRITC 2 (560).ndpi", 8), ("dicom/camelyon_jpeg.dcm", 8)],
)
def test_real_slides_of_other_kinds_run(name, tiles):
    flags = ["--model", "none", "--min-tissue", 0, "--max-tiles", 8]
    assert record("s.json", "--slide", shared_slide(name), *flags).summary["tiles"] == tiles


def test_control_characters_in_a_session_never_reach_the_terminal(tmp_path):
    path = Script(name="a\x1b[2Jb.svs").batches(5).end().save(tmp_path / "s.json")
    assert "a?[2Jb.svs" in run_cli("report", path).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--slide", "missing.svs"], "No such file"),
        (["--slide", "text.svs"], "not a slide"),
        (["--slide", "cut.tiff"], "truncated"),
        (["--slide", "empty"], "holds no slide"),
        ([], "no slide was given"),
        (["ok.tiff"], "goes after --slide"),
        (["--slide", "ok.tiff", "--model", "resnet5O"], "did you mean resnet50"),
        (["--slide", "ok.tiff", "--device", "cuda"], "--device cpu"),
        (["--slide", "ok.tiff", "--level", "3"], "no level 3"),
        (["--slide", "ok.tiff", "--mpp", "1", "--level", "0"], "only one"),
        (["--slide", "ok.tiff", "--overlap", "1"], "--overlap must be"),
        (["--slide", "ok.tiff", "--workers", "many"], "--workers"),
        (["--slide", "ok.tiff", "--openslide-cache", "lots"], "not a size"),
        (["--slide", "ok.tiff", "--weights", "gone.pt"], "no weights file"),
        (["--slide", "ok.tiff", "--embeddings", "text.svs/x"], "cannot write embeddings"),
        (["--slide", "ok.tiff", "--out", "nowhere/s.json"], "cannot write nowhere/s.json"),
        (["--slide", "ok.tiff", "--out", "ok.tiff"], "named like a slide"),
        (["--slide", "ok.tiff", "--out", "empty"], "not a regular file"),
    ],
)
def test_bad_input_gets_one_line_and_harms_nothing(tmp_path, slide, arguments, cause):
    (tmp_path / "ok.tiff").write_bytes(slide.read_bytes())
    (tmp_path / "cut.tiff").write_bytes(slide.read_bytes()[:200_000])
    (tmp_path / "text.svs").write_text("hello")
    (tmp_path / "old.json").write_text("an earlier session")
    (tmp_path / "empty").mkdir()

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    out = [] if "--out" in arguments else ["--out", "old.json"]
    done = run_cli(
        "record", *arguments, *out, "--force", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert cause in line
    assert files() == before


def test_an_existing_session_is_replaced_only_with_force(tmp_path, slide):
    (tmp_path / "s.json").write_text("precious")
    flags = ["--slide", slide, "--model", "none"]
    assert "--force" in run_cli("record", *flags, "--out", "s.json").stderr
    assert (tmp_path / "s.json").read_text() == "precious"
    assert record("s.json", *flags, "--force").summary["status"] == "complete"
    assert [path.name for path in tmp_path.iterdir()] == ["s.json"]


def test_the_version_is_printed():
    assert run_cli("--version").stdout.strip() == wsiprof.__version__


def test_loading_a_session_imports_no_torch(recorded):
    code = "import sys, wsiprof; wsiprof.load(sys.argv[1]).summary; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, recorded]).strip() == b"False"


def test_the_demo_slide_can_be_saved_in_larger_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    command = ["demo", "--block", 512, "--save-slide", "slow.tiff"]
    assert [run_cli(*command).returncode for _ in range(2)] == [0, 2]
    with tifffile.TiffFile("slow.tiff") as file:
        assert file.pages[0].tilewidth == 512

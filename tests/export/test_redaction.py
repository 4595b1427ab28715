"""If two sessions that differ in every name give the same bytes, no name is in them."""

import gzip
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from wsiprof import events as ev
from wsiprof.analysis.report.summary import summarise
from wsiprof.events import facts
from wsiprof.export.redaction import RedactedTimeline
from wsiprof.sessions.follower import Follower
from wsiprof.units import MS, SECOND

from scripted import GPU, Script, cohort, on_gpu, with_lane

FORMATS = ("perfetto", "html", "csv")
RECORDED = sorted((Path(__file__).parents[1] / "sessions").glob("*.gz"))


def planted(name, watched):
    path = f"/home/{name}/{name}.svs"
    texts = dict.fromkeys(("vendor", "fingerprint", "coords_sha256", "blocks_refusal"), name)
    script = Script(name, **texts, path=path).on(host=name, system=name, libraries={name: name})
    settings = dict.fromkeys(("weights", "model", "embeddings", "device", name), path)
    script.run = replace(
        script.run,
        **dict.fromkeys(("id", "wsiprof_version", "wsiprof_commit", "started_at"), name),
        command=["wsiprof", path],
        settings=script.run.settings | settings | {"slide": [path], "command": ["python", path]},
        slide_paths=[path],
        watched=watched,
    )
    engine = replace(
        script.timeline().first_lane.engine,
        model=name if watched else f"{name}:factory",
        weights=facts.Weights(kind="file", sha256=name, parameters=1, source=path, revision=name),
        libraries={name: name},
    )
    gpu = replace(GPU, uuid=name, driver=name, cuda=name)
    script.add(ev.EngineReady, engine=engine, gpu=gpu).add(ev.GpuIdentified, gpu=gpu)
    for _ in range(20):
        script.batches(3).add(ev.GilProbe, wait_ns=5 * MS, holder=name)
    script.add(ev.StageTimed, name=name, start=script.t - SECOND).hang(1)
    frames = [f"read_region ({path}:1)", f"{name} ({name}.py:2)"]
    thread = facts.ThreadStack(name=name, running=False, owns_gil=False, frames=frames)
    script.add(ev.StackDump, pid=1, worker=0, threads=[thread]).hang(2).batches(30)
    script.add(ev.StackSamples, start=0, role="loop", frames=frames, stacks=[([0, 1], 3)])
    kernels = [facts.Kernel(name=name, calls=1, total_ms=1)]
    trace = dict.fromkeys(facts.KernelTrace.__struct_fields__, 1) | {"top_kernels": kernels}
    script.add(ev.KernelTraced, trace=facts.KernelTrace(**trace))
    script.add(ev.Notice, message=path).add(ev.Output, text=path)
    script.add(ev.Limit, subject=name, reason=path).add(ev.Limit, subject="stacks", reason=path)
    script.add(ev.SlideFailed, slide=1, message=path)
    script.add(ev.TilesFailed, slide=0, coords=[(0, 0)], message=path)
    script.add(ev.EmbeddingsSaved, slide=0, path=path, tiles=1)
    return script.add(ev.End, status="failed", message=path, traceback=path)


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_the_output_does_not_depend_on_any_name(export, format, watched):
    assert "janedoe" in export(planted("janedoe", watched), format)
    long, short = (export(planted(name, watched), format, True) for name in ("janedoe", "a"))
    assert long == short
    assert "slide 1" in long and not re.search("janedoe|/home|data:image", long)


def test_a_hung_read_is_still_known_by_its_stack():
    script = planted("janedoe", watched=False)
    timeline = RedactedTimeline(script.run)
    for event in script.events:
        timeline.add(event)
    [plain], [redacted] = summarise(script.timeline()).alerts, summarise(timeline).alerts
    assert plain.cause == redacted.cause == "storage"
    assert "Worker 0 is blocked in read_region (redacted)." in redacted.evidence


@pytest.mark.parametrize("packed", RECORDED, ids=lambda path: path.name)
def test_figures_and_causes_of_real_sessions_are_unchanged(packed, tmp_path):
    (session := tmp_path / "real.json").write_bytes(gzip.decompress(packed.read_bytes()))
    follower = Follower(session)
    follower.timeline = RedactedTimeline(follower.timeline.head)
    plain, redacted = summarise(Follower(session).catch_up()), summarise(follower.catch_up())
    for name in ("tiles_per_second", "gpu_busy_fraction", "stages", "labels", "warnings"):
        assert getattr(plain, name) == getattr(redacted, name)
    for name in ("cause", "other_causes", "flags", "predicted_tiles_per_second"):
        assert getattr(plain.verdict, name) == getattr(redacted.verdict, name)


def with_and_without(script):
    timeline = RedactedTimeline(script.run)
    for event in script.events:
        timeline.add(event)
    return summarise(script.timeline()), summarise(timeline)


@pytest.mark.parametrize("uuid", [GPU.uuid, "another"])
def test_gpus_are_still_told_apart(uuid):
    script = with_lane(cohort([0], more=1), on_gpu(cohort([20], first=1), uuid))
    plain, redacted = with_and_without(script)
    assert redacted.cohort.gpu_hours == plain.cohort.gpu_hours
    assert redacted.gpu_busy_fraction == plain.gpu_busy_fraction
    assert redacted.ceiling_tiles_per_second == plain.ceiling_tiles_per_second


def test_a_projection_needs_no_file_size():
    script = cohort([0, 0]).end()
    script.run = replace(script.run, sample=facts.Sample(slides=10, file_bytes=50 << 30))
    plain, redacted = (summary.cohort.projection for summary in with_and_without(script))
    assert (redacted.tiles, redacted.seconds) == (plain.tiles, pytest.approx(plain.seconds))

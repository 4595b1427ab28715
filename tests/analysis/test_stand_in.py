"""The step that puts the engine in the place of CLAM or TRIDENT, on a made-up clock."""

import pytest
from msgspec.structs import replace

from wsiprof import events as ev
from wsiprof.analysis.diagnosis.script_changes import READ_TILES, SERVE_BLOCKS
from wsiprof.analysis.diagnosis.suggestions import suggestions
from wsiprof.analysis.report.summary import summarise
from wsiprof.events.command import ToolJob
from wsiprof.export.redaction import RedactedTimeline
from wsiprof.presets import PRESETS

from watched import BATCH, H100, Watched

UNI = ("VisionTransformer", PRESETS["uni"].parameters)
CLAM = ToolJob(
    tool="clam",
    model="uni",
    weights="/lab/uni.bin",
    slides="/lab/my slides",
    manifest="/lab/a.csv",
    coords="/lab/patches",
    embeddings="/lab/out",
)
COMMAND = (
    "wsiprof record --like clam --slide '/lab/my slides' --manifest /lab/a.csv"
    " --coords /lab/patches --model uni --weights /lab/uni.bin --embeddings /lab/out --resume"
)
STARVED = {"batches": 100, "workers": 8, "read": 600, "transform": 400, "forward": 160, "gpu": H100}


def watched(*jobs, before=0, model=UNI, precision=None, **loop):
    script = Watched().work(before, "segment").loop(model=model, **loop)
    for job in jobs:
        script.add(ev.ToolRecognised, job=job)
    if precision:
        engine = replace(script.timeline().first_lane.engine, precision=precision)
        script.add(ev.EngineReady, engine=engine, gpu=loop.get("gpu"))
    return script.end()


def test_it_is_the_last_step_keeps_the_earlier_autocast_and_reaches_the_models_rate():
    *earlier, last = steps = watched(CLAM, **STARVED).summary().verdict.steps
    assert earlier == watched(**STARVED).summary().verdict.steps
    assert last.command == f"{COMMAND} --precision autocast-fp16"
    assert (last.changes_results, last.binds_next) == (True, "model")
    rates = [step.predicted_tiles_per_second for step in steps]
    assert rates == sorted(rates)
    assert rates[-1] == pytest.approx(6.5 * BATCH / 0.16, rel=0.05)


def test_with_a_quick_model_its_rate_is_what_the_cores_can_decode():
    last = watched(CLAM, **STARVED | {"forward": 2}).summary().verdict.steps[-1]
    assert (last.command, last.binds_next) == (COMMAND, "decode")
    assert last.predicted_tiles_per_second == pytest.approx(16 * BATCH / (0.6 * 1.3 / 4.5), rel=0.1)


@pytest.mark.parametrize(
    ("slide", "served", "read_tiles", "engine"),
    [
        ({"vendor": "generic-tiff"}, True, True, True),
        ({"vendor": "generic-tiff", "jpeg": False}, False, True, True),
        ({"vendor": "aperio", "level": 1, "downsample": 4.0003}, False, True, False),
        ({"vendor": "philips"}, False, True, True),
        ({"vendor": "dicom", "level": 1, "downsample": 2.0}, False, True, True),
        ({"vendor": "dicom", "level": 1, "downsample": 2.001}, False, False, False),
        ({"vendor": "hamamatsu", "path": "/a.ndpi"}, False, True, True),
        ({"vendor": "hamamatsu", "level": 1, "downsample": 2.0}, False, False, False),
        ({"vendor": "hamamatsu", "path": "/a.vms"}, False, False, False),
        ({"vendor": "mirax"}, False, False, False),
    ],
)
def test_the_blocks_reader_is_counted_on_only_where_it_serves(slide, served, read_tiles, engine):
    script = watched(CLAM, **STARVED | {"batches": 40, "read": 3000, "forward": 2, "cached": 1})
    for number, event in enumerate(script.events):
        if isinstance(event, ev.SlideOpened):
            script.events[number] = replace(event, facts=replace(event.facts, **slide))
    *earlier, last = script.summary().verdict.steps
    flags = {flag for step in earlier for flag in step.flags}
    assert (SERVE_BLOCKS in flags, READ_TILES in flags) == (served, read_tiles)
    rate = 16 * BATCH / (3 * 1.3 / 4.5 if engine else 3)
    assert last.predicted_tiles_per_second == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize(
    ("precision", "flag"), [("fp16", ""), ("bf16", " --precision autocast-bf16")]
)
def test_tridents_command_has_its_files_its_gpus_and_its_precision(precision, flag):
    more = {"endings": (".ndpi", ".svs"), "gpus": (1, 2), "variables": (("HF_HOME", "/a b"),)}
    job = replace(CLAM, tool="trident", manifest=None, weights=None, **more)
    assert watched(job, precision=precision, **STARVED).summary().verdict.steps[-1].command == (
        "HF_HOME='/a b' wsiprof record --like trident --slide '/lab/my slides'/*.ndpi"
        " '/lab/my slides'/*.svs --coords /lab/patches --model uni --device cuda:1,cuda:2"
        f" --embeddings /lab/out --resume{flag}"
    )


def test_a_healthy_job_keeps_its_advice():
    summary = watched(CLAM).summary()
    first, second = suggestions(summary.verdict, summary.tiles_per_second)
    assert first == ("Reading keeps up; only a smaller model or a GPU would go faster.", None)
    assert second.text.startswith("Or: Run wsiprof's engine in place of CLAM.")
    assert second.command == COMMAND


def test_it_follows_the_advice_on_work_outside_the_loop():
    verdict = watched(CLAM, before=30).summary().verdict
    assert verdict.cause == "outside-loop"
    assert [step.command for step in verdict.steps] == [None, COMMAND]


def test_it_is_not_offered_for_another_model_or_for_two_jobs():
    assert watched(CLAM, model=("Segmenter", 4 * 10**7)).summary().verdict.steps == []
    assert watched(CLAM, replace(CLAM, embeddings="/b")).summary().verdict.steps == []


def test_redaction_keeps_the_rate_and_drops_the_command():
    script = watched(replace(CLAM, variables=(("HF_HOME", "/lab"),), endings=(".lab",)), **STARVED)
    timeline = RedactedTimeline(script.run)
    for event in script.events:
        timeline.add(event)
    plain, redacted = script.summary().verdict.steps[-1], summarise(timeline).verdict.steps[-1]
    assert vars(redacted) == vars(plain) | {"command": None}
    assert "lab" not in repr(timeline.command.tool_jobs)


def test_a_long_runs_roll_up_keeps_the_job():
    events = watched(CLAM).timeline().command.as_events()
    assert [event.job for event in events if isinstance(event, ev.ToolRecognised)] == [CLAM]

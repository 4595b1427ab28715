"""What the report says of decoding on the GPU, and of slides that it could decode."""

from msgspec.structs import replace

from wsiprof import events as ev
from wsiprof.analysis.report.rows import figure_rows, work_rows
from wsiprof.analysis.report.summary import summarise
from wsiprof.units import MS

from scripted import Script

JPEG_2000 = {"codec": "jpeg2000", "cpu_tile_ns": 20 * MS, "read_size": 512, "block": (256, 256)}


def changed(script, kind, change):
    script.events = [change(each) if isinstance(each, kind) else each for each in script.events]
    return script


def on_the_gpu(share):
    """Decoding takes this share of each batch's 20 ms."""
    script = Script(workers=2, decode="gpu", **JPEG_2000).batches(300).end()
    changed(script, ev.EngineReady, lambda e: replace(e, engine=replace(e.engine, decode="gpu")))
    taken = round(share * 20 * MS)
    return changed(
        script, ev.Batch, lambda e: replace(e, gpu_decode_ns=taken, forward_ns=20 * MS - taken)
    )


def starved(**slide):
    script = Script(workers=15, **JPEG_2000 | slide).batches(60, wait_ms=65, job_ms=1275).end()
    command = ["wsiprof", "record", "--workers", "15", "--like", "trident"]
    script.run = replace(script.run, command=command)
    return changed(script, ev.Ceiling, lambda e: replace(e, card_tflops=650))


def test_the_gpus_time_for_decoding_is_not_the_models():
    timeline = on_the_gpu(0.08).timeline()
    summary = summarise(timeline)
    assert (round(summary.forward_fraction, 2), round(summary.gpu_busy_fraction, 2)) == (0.92, 1)
    assert summary.verdict.cause == "model"
    assert "Decoding JPEG 2000 on the GPU takes 8.0%" in summary.verdict.evidence[1]
    assert "GPU decode 8.0%" in dict(figure_rows(timeline.run, summary))["Loop time"]


def test_it_is_the_cause_once_it_is_large():
    verdict = summarise(on_the_gpu(0.45).timeline()).verdict
    assert (verdict.cause, verdict.flags) == ("decode", [])
    assert "JPEG 2000 on the GPU takes 45.0%" in verdict.evidence[0]


def test_jpeg_2000_is_named_and_the_gpu_is_advised():
    verdict = summarise(starved().timeline()).verdict
    assert verdict.evidence[1].startswith("Decoding JPEG 2000 takes")
    assert verdict.steps[0].command == "wsiprof record --like trident --decode gpu"
    assert 0.85 * 3200 < verdict.predicted_tiles_per_second < 0.95 * 3200


def test_the_advice_says_why_the_gpu_cannot_decode():
    verdict = summarise(starved(gpu_refusal="it has several tiles").timeline()).verdict
    assert verdict.flags == [] and verdict.advice.endswith("as it has several tiles.")


def test_a_mixed_cohort_is_judged_by_the_slides_that_it_waited_for():
    script = Script(workers=15, decode="gpu", codec="jpeg")
    changed(
        script,
        ev.EngineReady,
        lambda e: replace(e, engine=replace(e.engine, decode="gpu", workers=2)),
    )
    changed(script, ev.SlideOpened, lambda e: replace(e, facts=replace(e.facts, workers=2)))
    first = next(each for each in script.events if isinstance(each, ev.SlideOpened)).facts
    second = replace(first, id="b", decode="cpu", workers=15, gpu_refusal="why", **JPEG_2000)
    script.run = replace(script.run, slide_paths=["/a.svs", "/b.svs", "/c.svs"])
    script.batches(50).add(ev.SlideOpened, slide=1, facts=second)
    script.next_slide(1).batches(100, wait_ms=65, job_ms=1275)
    script.add(ev.SlideOpened, slide=2, facts=replace(first, id="c")).next_slide(2).batches(50)
    timeline = script.end().timeline()
    summary = summarise(timeline)
    assert "JPEG 2000 takes" in summary.verdict.evidence[1]
    assert "in 15 workers" in summary.verdict.evidence[1]
    assert dict(work_rows(timeline.run, summary))["Decoding"] == "2 slides on the GPU, 1 on the CPU"

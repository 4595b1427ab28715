"""The app, driven by keys and clicks, on scripted runs."""

import re
import sys
import time
import zlib
from contextlib import asynccontextmanager

import msgspec
import pytest
from textual.command import CommandList

from wsiprof import events as ev
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.events.facts import ThreadStack
from wsiprof.record.detached import DetachedRecording
from wsiprof.record.preflight import plan_watch
from wsiprof.sessions.follower import Follower
from wsiprof.store.journal import Journal
from wsiprof.themes import PALETTES, preference
from wsiprof.tui.app import ProfilerApp

from rolled import MEDIUM, rolled_up
from scripted import Script, cohort, rank_of

VIEW_KEYS = "1234567"


def eventful(**options):
    """Healthy for 12 s, frozen for 3 s, starved for 12 s, hung for 2 s, starved for 12 s."""
    script = Script(planned=1500, **options).batches(600)
    script.stopped = (2,)
    script.hang(3).stopped = ()
    starved = {"wait_ms": 20, "job_ms": 150}
    return script.batches(300, **starved).hang(2).batches(300, **starved)


class Viewer:
    def __init__(self, pilot, clock):
        self.pilot, self.app, self._clock = pilot, pilot.app, clock

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def text(self):
        return "\n".join(strip.text.rstrip() for strip in self.strips)

    @property
    def time(self):
        return re.search(r"\d\d:\d\d", self.text.splitlines()[1])[0]

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.pilot.pause()
        return self.text

    async def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            await self.pilot.pause(0.05)

    async def click(self, label):
        y, line = next((y, line) for y, line in enumerate(self.text.splitlines()) if label in line)
        await self.pilot.click(offset=(line.index(label), y))
        await self.pilot.pause()
        return self.text

    async def wait(self, seconds=0.25):
        self._clock[0] += seconds
        self.app.tick()
        await self.pilot.pause()
        return self.text


@pytest.fixture
def watch(tmp_path):
    @asynccontextmanager
    async def open_viewer(script, size=(80, 24), **options):
        clock = [0.0]
        follower = Follower(script.save(tmp_path / "s.json"))
        follower.catch_up()
        async with ProfilerApp(follower, clock=lambda: clock[0], **options).run_test(
            size=size
        ) as pilot:
            await pilot.pause()
            yield Viewer(pilot, clock)

    return open_viewer


@pytest.mark.parametrize("size", [(80, 24), (160, 48)], ids=["80x24", "160x48"])
@pytest.mark.parametrize("gpu", [True, False], ids=["gpu", "cpu"])
async def test_layout(watch, snapshot, size, gpu):
    async with watch(eventful(gpu=gpu).end(), size) as viewer:
        for key in VIEW_KEYS if gpu else "14":
            text = await viewer.press(key)
            assert "…" not in text
            assert text == snapshot(name=f"view {key}")


async def test_replay_opens_at_the_end_and_space_plays_from_the_start(watch):
    async with watch(eventful().end()) as viewer:
        assert re.search(r"DONE +slide\.svs", viewer.text)
        assert "whole run" in viewer.text
        assert viewer.time == "00:44"
        assert "Loading the model" in await viewer.press("space")
        assert viewer.time == "00:00"
        assert "MODEL-BOUND" in await viewer.wait(10)
        assert "3,200 tiles/s of 3,200 (100%)" in viewer.text
        await viewer.press(">")
        assert "STALL · WORKER FROZEN" in await viewer.wait(3)
        assert viewer.time == "00:16"
        assert "PAUSED" in await viewer.press("space")
        await viewer.wait(5)
        assert viewer.time == "00:16"
        await viewer.press("space")
        assert "DONE" in await viewer.wait(60)


async def test_stepping_zooming_and_jumping_between_alerts(watch):
    async with watch(eventful().end()) as viewer:
        await viewer.press("p")
        assert viewer.time == "00:32"
        await viewer.press("p")
        assert viewer.time == "00:18"
        await viewer.press("n")
        assert viewer.time == "00:32"
        await viewer.press("left")
        assert viewer.time == "00:30"
        await viewer.press("pagedown")
        assert viewer.time == "00:44"
        assert "00:10" in viewer.text
        zoomed = await viewer.press("plus", "plus", "plus")
        assert "00:10" not in zoomed
        assert "00:40" in zoomed
        assert "00:10" in await viewer.press("0")
        assert "zoom" not in (await viewer.press("2", *["plus"] * 3)).splitlines()[-1]
        assert [n.message for n in viewer.app._notifications] == ["Map has no time axis to zoom"]
        assert "00:10" in await viewer.press("1")
        await viewer.press("home")
        assert viewer.time == "00:00"
        assert "DONE" in await viewer.press("end")


async def test_a_live_run_is_followed_and_can_be_paused(watch, tmp_path):
    script = Script().batches(300)

    def append_new_events():
        with (tmp_path / "s.json").open("ab") as file:
            file.write(script.journal()[file.tell() :])

    async with watch(script) as viewer:
        assert re.search(r"LIVE.* 30% ETA 00:14", viewer.text)
        script.hang(2)
        append_new_events()
        assert "STALLED" in await viewer.wait()
        assert "2.0 s+" in viewer.text
        await viewer.press("space")
        script.batches(600, wait_ms=20, job_ms=150)
        append_new_events()
        await viewer.wait()
        assert viewer.time == "00:11"
        assert "DECODE-BOUND" in await viewer.press("end")
        assert "Try --workers 9: about 3,200 tiles/s (2.0x)" in viewer.text


async def test_enter_on_an_alert_shows_its_evidence_and_goes_there(watch):
    async with watch(eventful().end()) as viewer:
        evidence = await viewer.press("6", "up", "enter")
        assert "Worker 2 stopped by a signal" in evidence
        assert re.search(r"PSI cgroup +cpu 10.0%", evidence)
        await viewer.press("escape")
        assert viewer.time == "00:18"


async def test_the_slowest_batches_sort_and_lead_to_their_moment(watch):
    async with watch(eventful().end()) as viewer:
        assert re.search(r"▼total.*\n.*00:18.0 +600 +3,040 .* 4200,1800", await viewer.press("5"))
        assert "▼wait" in await viewer.press("s")
        assert "▼model" in await viewer.click("model")
        await viewer.click("total")
        await viewer.press("down", "enter")
        assert viewer.time == "00:32"


async def test_the_map_fills_in_and_has_its_overlays(watch, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with watch(eventful().end()) as viewer:
        late = (await viewer.press("2")).count("█")
        assert 0 < (await viewer.press("p", "p")).count("█") < late * 0.6
        assert "ms a tile" in await viewer.press("h")
        assert "+++++" in await viewer.press("g")
        for key in VIEW_KEYS:
            await viewer.press(key)
            styles = [segment.style for strip in viewer.strips for segment in strip]
            colours = [colour for style in styles for colour in (style.color, style.bgcolor)]
            assert all(colour is None or colour.is_default for colour in colours)


def inked(left_out):
    """A map whose top half has no tiles."""
    script = Script().batches(5).end()
    grid = zlib.compress(b"\xff" * 2400 + bytes(2400))
    replace = msgspec.structs.replace
    script.events = [
        replace(e, map=replace(e.map, batch_grid=grid, job_grid=grid, left_out=left_out))
        if isinstance(e, ev.SlideOpened)
        else e
        for e in script.events
    ]
    return script


@pytest.mark.parametrize("colour", [True, False])
async def test_the_map_shows_ink_that_was_left_out(watch, monkeypatch, colour):
    if not colour:
        monkeypatch.setenv("NO_COLOR", "1")
    async with watch(inked(zlib.compress(b"\1" * 200 + bytes(1000)))) as viewer:
        text = await viewer.press("2")
        if colour:
            segments = [segment for strip in viewer.strips for segment in strip]
            key = segments[[s.text.startswith(" left out") for s in segments].index(True) - 1]
            drawn = {s.style.color.triplet for s in segments if "▀" in s.text}
            assert tuple(level & 0xFC for level in key.style.color.triplet) in drawn
        else:
            assert "x left out: ink, border" in text
            assert text.count("x" * 40) == 3
        assert "left out" not in await viewer.press("h")


@pytest.mark.parametrize(("left_out", "damaged"), [(None, False), (zlib.compress(b"\1"), True)])
async def test_a_map_with_no_usable_marks_claims_none(watch, left_out, damaged):
    async with watch(inked(left_out)) as viewer:
        text = await viewer.press("2")
        assert "left out" not in text
        assert ("damaged" in text) == damaged


async def test_the_mouse_switches_views_and_seeks(watch):
    async with watch(eventful().end()) as viewer:
        assert "GPU power" in await viewer.click("4 System")
        await viewer.click("━")
        assert viewer.time == "00:00"
        assert "Metrics" in await viewer.click("? help")


async def test_themes_are_chosen_and_remembered(watch):
    def background(viewer):
        return next(iter(viewer.strips[5])).style.bgcolor.triplet.hex

    async with watch(eventful().end(), theme="light") as viewer:
        assert background(viewer) == PALETTES["light"].background
    async with watch(eventful().end()) as viewer:
        assert background(viewer) == PALETTES["light"].background
        await viewer.press("ctrl+p", *"blind")
        await viewer.app.workers.wait_for_complete()
        commands = viewer.app.screen.query_one(CommandList)
        await viewer.until(lambda: commands.option_count == 1 and commands.highlighted == 0)
        await viewer.press("enter")
        await viewer.until(lambda: len(viewer.app.screen_stack) == 1)
        await viewer.until(lambda: background(viewer) == PALETTES["colour-blind"].background)
        await viewer.press("t")
    assert preference.recall() == "dark"


async def test_names_and_errors_are_never_markup(watch):
    name, error = "slide_H&E [red]_5.tiff", "cannot read [bold]x[/] [@click=quit]"
    script = Script(name=name).batches(50).add(ev.Notice, message="[/oops] 切片\x1b[2J")
    async with watch(script.end("failed", error)) as viewer:
        assert name in viewer.text
        assert error in viewer.text
        assert "[/oops] 切片?[2J" in viewer.text
        assert all(strip.cell_length == 80 for strip in viewer.strips)
        evidence = await viewer.press("e")
        assert error in evidence
        assert "[/oops]" in evidence


def cut(script, count):
    script.events = script.events[:count]
    return script


@pytest.mark.parametrize(
    "script",
    [
        cut(Script(), 0),
        cut(Script(), 5).add(ev.End, status="failed", message="no"),
        Script().end(),
        Script().hang(2),
        Script().batches(1).end(),
        Script(workers=40, block=None).batches(100),
    ],
    ids=[
        "no events",
        "failed early",
        "no batches",
        "first batch late",
        "one batch",
        "many workers",
    ],
)
async def test_every_view_survives_odd_runs_and_any_size(watch, script):
    async with watch(script) as viewer:
        await viewer.press("2", "h", "g")
        for size in [(80, 24), (60, 17), (121, 35), (200, 60), (20, 5)]:
            await viewer.pilot.resize_terminal(*size)
            for number in range(len(VIEW_KEYS)):
                viewer.app.action_show_view(number)
                await viewer.pilot.pause()
                assert ("too small" in " ".join(viewer.text.split())) == (size == (20, 5))
                assert size == (20, 5) or "╯" in viewer.text


class Started:
    error = None


@pytest.mark.parametrize(("keys", "stop"), [("qs", True), ("ql", False), (["ctrl+c"], True)])
async def test_quitting_a_live_run_asks_what_to_do_with_it(watch, keys, stop):
    async with watch(Script().batches(50), recording=Started()) as viewer:
        assert "Stop and save" in await viewer.press("q")
        assert "Stop and save" not in await viewer.press("escape")
        await viewer.pilot.press(*keys)
    assert viewer.app.return_value is stop


async def test_a_large_session_shows_its_saved_verdict_while_it_is_read(tmp_path, monkeypatch):
    script = Script().batches(6000, wait_ms=20, job_ms=150).end()
    journal = Journal(tmp_path / "s.json", script.run, force=False)
    for event in script.events:
        journal.append(event)
    journal.flush()
    journal.finish(script.run, RULES_VERSION, msgspec.to_builtins(summarise(script.timeline())))
    journal.close()
    follower = Follower(journal.path)
    follower.advance()
    with monkeypatch.context() as slow_disk:
        slow_disk.setattr(follower, "advance", lambda: time.sleep(0.01) or True)
        slow_disk.setattr("wsiprof.tui.app._LOAD_SECONDS", 0.01)
        async with ProfilerApp(follower).run_test() as pilot:
            viewer = Viewer(pilot, [0])
            await viewer.wait()
            assert re.search(r"LOADING.*DECODE-BOUND.*1,600 tiles/s.* of 04:03", viewer.text, re.S)
            slow_disk.delattr(follower, "advance")
            follower.catch_up()
            assert "Loop time" in await viewer.wait()


async def test_stacks_are_shown_for_the_loop_and_the_workers_apart(watch):
    script = Script().batches(100)
    frames = ["MainThread", "run (loop.py:1)", "[bold]conv (conv.py:2)", "decode (blocks.py:3)"]
    for role, stacks in (("loop", [([0, 1, 2], 3), ([0, 1], 1)]), ("workers", [([0, 3], 5)])):
        script.add(ev.StackSamples, start=0, role=role, frames=frames, stacks=stacks)
    async with watch(script.end()) as viewer:
        loop, workers = (await viewer.press("7")).split("Workers ─")
        assert re.search(r"75% +75% .* \[bold\]conv conv.py:2", loop)
        assert ("decode" in loop, "decode" in workers, "conv" in workers) == (False, True, False)
        assert loop.index("conv") < loop.index("run loop")
        tree = await viewer.press("s")
        assert tree.index("run loop") < tree.index("conv")


async def test_a_stalls_dump_is_in_its_evidence_and_in_the_stacks_view(watch):
    thread = ThreadStack(
        name="MainThread", running=False, owns_gil=False, frames=["_fetch (b.py:8)"]
    )
    script = Script().batches(50).hang(1.2).add(ev.StackDump, pid=1, worker=2, threads=[thread])
    async with watch(script.hang(1).end(), (100, 40)) as viewer:
        assert "worker 2: waiting" in await viewer.press("7")
        assert "Stack of worker 2: waiting" in await viewer.press("6", "enter")


async def test_a_watched_run_shows_its_lanes_its_reads_and_its_output(slide, tmp_path):
    code = """
import openslide, os, sys, time, wsiprof
rank = int(os.fork() == 0)
os.environ["LOCAL_RANK"] = str(rank)
slide = openslide.OpenSlide(sys.argv[1])
for x in range(0, 1000 + 1000 * rank, 100):
    slide.read_region((x, 0), 0, (100, 100))
    with wsiprof.stage("forward", tiles=1): time.sleep(0.05)
print("\\x1b[1mat 10%\\r[b]all done")
rank or os.wait()
"""
    argv = [sys.executable, "-c", code, str(slide)]
    run, out = plan_watch(argv, tmp_path / "s.json", stacks=False, force=False, logged=True)
    assert DetachedRecording(run, out, argv).wait() == 0
    async with ProfilerApp(Follower(out)).run_test(size=(120, 30)) as pilot:
        viewer = Viewer(pilot, [0])
        assert re.search(r"tissue.tiff +lane 0 of 2 .* 30 tiles", await viewer.press("1"))
        assert "lane 1 of 2" in await viewer.press("l")
        assert re.search(r"0 .* 1 slide.*\n.*1 .* 1 slide", await viewer.press("9"))
        assert re.search(r"Parts read.*\n.*████", await viewer.press("2"))
        for key in "34567e":
            assert "lane 1" in viewer.text
            await viewer.press(key)
        output = await viewer.press("escape", "8")
        assert (output.count("│ [b]all done"), "10%" in output) == (2, False)


@pytest.mark.parametrize("size", [(80, 24), (160, 48)], ids=["80x24", "160x48"])
async def test_the_slides_view_lists_a_cohort_and_goes_to_a_slide(watch, snapshot, size):
    async with watch(cohort([0, 0, 60, None, 0], more=3).end("interrupted"), size) as viewer:
        assert await viewer.press("8") == snapshot
        assert re.search(r"✗ s3 .*truncated.*\n.*! s2 .* 800 .* decode", await viewer.press("s"))
        text = await viewer.press("down", "enter")
        assert re.search(r"PAUSED +3/8 s2.svs", text)


async def test_the_ranks_of_a_job_replay_as_one(tmp_path):
    scripts = [rank_of(cohort([wait, wait]).end(), n, 2) for n, wait in enumerate((0, 40))]
    followers = [Follower(script.save(tmp_path / f"{n}.json")) for n, script in enumerate(scripts)]
    async with ProfilerApp(followers).run_test(size=(120, 30)) as pilot:
        viewer = Viewer(pilot, [0])
        assert re.search(r"rank 0 of 2(.|\n)*MODEL-BOUND", await viewer.press("1"))
        assert re.search(r"rank 1 of 2(.|\n)*DECODE-BOUND", await viewer.press("l"))
        text = await viewer.press("8")
        assert "4 of 4 slides done" in text
        assert re.search(r"r1 +cuda:0 +1,067 .* runs at 33% of the others' rate", text)
        assert "rank 0 of 2" in await viewer.press("up", "up", "up", "enter")


async def test_every_view_draws_a_stretch_that_was_rolled_up(tmp_path):
    script = cohort([0] * 100).hang(2).batches(1500).end()
    rolled_up(script, tmp_path / "s.json", MEDIUM)
    async with ProfilerApp(Follower(tmp_path / "s.json")).run_test(size=(160, 48)) as pilot:
        viewer = Viewer(pilot, [0])
        assert re.search(r"forward .* 20.0 +20.0 +20.0", await viewer.press("5"))
        pilot.app.action_seek(50 * 10**9)
        text = await viewer.press("1")
        assert re.search(r"47/100 s46.svs(.|\n)*MODEL-BOUND .* s, rolled up", text)
        assert re.search(r"forward +20.0 +n/a +100%", text)
        for key in "2345678e":
            assert "s46.svs" in await viewer.press(key)

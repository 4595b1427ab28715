"""The app, driven by keys and clicks, on scripted runs."""

import re
import sys
import time

import msgspec
import pytest
from textual.command import CommandList

from wsiprof import events as ev
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.record.detached import DetachedRecording
from wsiprof.record.preflight import plan_watch
from wsiprof.sessions.follower import Follower
from wsiprof.store.journal import Journal
from wsiprof.themes import PALETTES, preference
from wsiprof.tui.app import ProfilerApp

from driven_app import VIEW_KEYS, Viewer, eventful
from rolled import MEDIUM, rolled_up
from scripted import Script, cohort, rank_of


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
        assert re.search(r"0 .* 1 slide.*\n.*1 .* 1 slide", await viewer.press("8"))
        assert re.search(r"(?s)Read cost.*▀▀▀▀.*ms a tile", await viewer.press("2"))
        for key in "34567e":
            assert "lane 1" in viewer.text
            await viewer.press(key)
        output = await viewer.press("escape", "9")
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

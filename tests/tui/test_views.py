"""What single views show: batches, the map and stacks."""

import re
import zlib

import msgspec
import pytest

from wsiprof import events as ev
from wsiprof.events.facts import ThreadStack

from driven_app import VIEW_KEYS, eventful
from scripted import Script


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

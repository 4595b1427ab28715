"""Damages sessions and bench results at random, and reads them in every way that users can.

    python fuzz/sessions.py --seconds 60 --seed 1 [MORE.json ...]

Only `InputError` may come out. A file that raises anything else is kept, and named.
"""

import argparse
import base64
import contextlib
import gzip
import io
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests" / "helpers")]

import wsiprof  # noqa: E402
from wsiprof import events as ev  # noqa: E402
from wsiprof.analysis.report.snapshot import Snapshot  # noqa: E402
from wsiprof.cli.export import run_export  # noqa: E402
from wsiprof.cli.report import run_report  # noqa: E402
from wsiprof.events import facts  # noqa: E402
from wsiprof.sessions.follower import Follower  # noqa: E402

from rolled import rolled_up  # noqa: E402
from scripted import Script  # noqa: E402
from watched import H100, Watched  # noqa: E402

ODD_NUMBERS = [0, -1, 1, 2, 7, 1000, 2**31, 2**62, -(2**62), 10**30, 10**400, 0.5, 1e300, 1e-300]
ODD_VALUES = [*ODD_NUMBERS, None, True, "", "x", "\x1b[2J[b]\n", [], {}, [[]], [0], {"a": None}]
SECONDS_A_FILE = 30
MEMORY_BYTES = 4 << 30


def originals(folder: Path, more: list[Path]) -> list[bytes]:
    script = Script().batches(25).hang(1.6)
    threads = [facts.ThreadStack(name="main", running=True, owns_gil=True, frames=["f (a.py:1)"])]
    script.add(ev.StackDump, pid=1, worker=0, threads=threads).batches(10, wait_ms=300)
    script.add(ev.StackSamples, start=0, role="loop", frames=["main", "f"], stacks=[([0, 1], 3)])
    script.add(ev.TilesFailed, slide=0, coords=[(0, 0)], message="damaged")
    script.add(ev.SlideFailed, slide=0, message="gone").add(ev.SlideSkipped, slide=0)
    script.add(ev.EmbeddingsSaved, slide=0, path="a.h5", tiles=1).add(ev.Dropped, count=1, tiles=1)
    script.add(ev.WorkerDied, worker=0, exit_code=-9).add(ev.TilesRead, slide=0, cells=[0]).end()
    long = Script().batches(200).hang(2).batches(300).end()
    job = Watched().part("imports", 0.2).work(1.2, "<module>", "segment")
    job.loop(1, model=("Otsu", 0), read_size=2048).loop(5, gpu=H100, read=400, after=30)
    job.add(ev.TilesShared, loop=1, shares=[(0, 1, 5)]).end()
    saved = [*sorted((ROOT / "tests" / "sessions").glob("*.json*")), *more]
    return [
        *[script.journal(), job.journal()] * 3,
        *[rolled_up(long, folder / "rolled.json").read_bytes()] * 2,
        *(gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes() for p in saved),
    ]


def damage_bytes(text: bytes, dice: random.Random) -> bytes:
    at, length = dice.randrange(len(text) + 1), dice.choice([1, 1, 8, 200, 5000])
    insert = dice.choice([b"", dice.randbytes(length), b"\0" * length, text[at : at + length] * 2])
    return text[:at] if dice.random() < 0.2 else text[:at] + insert + text[at + length :]


def damage_values(text: bytes, dice: random.Random) -> bytes:
    if b"wsiprof-journal" in text[:40]:
        head, *events = map(json.loads, text.splitlines())
    else:
        events = (head := json.loads(text)).pop("events", [])
        if "rules" in head and dice.random() < 0.5:  # So that the saved summary is not used.
            head["rules"] = head["summary"] = None
    by_kind: dict[str, list[Any]] = {}
    for event in events:
        by_kind.setdefault(event["kind"], []).append(event)
    for _ in range(dice.choice([1, 2, 5, 12])):
        kind = dice.choice([*by_kind, *[None] * (4 if head.get("rules") is None else 40)])
        if kind and dice.random() < 0.1:
            events = [event for event in events if event.get("kind") != kind]
        else:
            _change(dice.choice(by_kind[kind]) if kind else head, dice)
    if dice.random() < 0.05:
        dice.shuffle(events)
    if head.get("format") == "wsiprof-journal":
        return "".join(json.dumps(line) + "\n" for line in (head, *events)).encode()
    return json.dumps(head | {"events": events}).encode()


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    keys = list(value) if isinstance(value, dict) else range(min(3, len(value)))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _change(root: Any, dice: random.Random) -> None:
    holder, key = dice.choice([*_places(root)] or [({0: 0}, 0)])
    old, roll = holder[key], dice.random()
    if roll < 0.15 and key != "kind":
        del holder[key]
    elif roll < 0.8 and isinstance(old, int | float):
        holder[key] = dice.choice([*ODD_NUMBERS, -old, old * 1000])
    elif roll < 0.8 and holder is root.get("columns"):
        with contextlib.suppress(ValueError, TypeError, zlib.error):
            column = np.frombuffer(zlib.decompress(base64.b64decode(old))).copy()
            column[dice.randrange(len(column))] = dice.choice([np.nan, np.inf, -1, 0, 1e18, 1e300])
            holder[key] = base64.b64encode(zlib.compress(column.tobytes())).decode()
    elif roll < 0.5 and isinstance(old, dict | list | str):
        holder[key] = type(old)()
    else:
        holder[key] = json.loads(json.dumps(dice.choice(ODD_VALUES)))


def look_at_moments(path: Path) -> None:
    timeline = Follower(path).catch_up()
    figures = [name for name, each in vars(Snapshot).items() if isinstance(each, cached_property)]
    for lane in timeline.lanes.values():
        for at in (0, timeline.now // 2, timeline.now * 9 // 10, timeline.now):
            snapshot = Snapshot(lane, at)
            for name in figures:
                getattr(snapshot, name)
            for stall in snapshot.stalls:
                snapshot.alert(stall)


def read_in_every_way(path: Path, dice: random.Random) -> None:
    out, redact = path.with_name("exported"), dice.random() < 0.3
    ways = [
        lambda: wsiprof.load(path).summary,
        lambda: wsiprof.load(path).run,
        lambda: list(wsiprof.load(path).events()),
        lambda: run_report([path], as_json=False),
        lambda: run_report([path], as_json=True),
        lambda: look_at_moments(path),
        *(
            lambda format=format: run_export(path, format, out, redact=redact, force=True)
            for format in ("csv", "perfetto", "html")
        ),
    ]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        for way in ways:
            with contextlib.suppress(wsiprof.InputError):
                way()


def _too_slow(*_: object) -> None:
    raise KeyboardInterrupt(f"over {SECONDS_A_FILE} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("more", nargs="*", type=Path, help="further files to start from")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGALRM, _too_slow)
    warnings.simplefilter("ignore", RuntimeWarning)
    folder = Path(tempfile.mkdtemp(prefix="wsiprof-fuzz-"))
    texts, path = originals(folder, options.more), folder / "case.json"
    weights = [len(text) ** -1 for text in texts]  # Small files are quick.
    deadline, count, found = time.monotonic() + options.seconds, 0, set()
    while time.monotonic() < deadline:
        dice, count = random.Random(f"{options.seed}:{count}"), count + 1
        damage = damage_bytes if dice.random() < 0.15 else damage_values
        path.write_bytes(damage(dice.choices(texts, weights)[0], dice))
        os.utime(path, (0, 0) if dice.random() < 0.8 else None)  # A fresh journal is running.
        signal.alarm(SECONDS_A_FILE)
        try:
            read_in_every_way(path, dice)
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and not error.args:
                raise
            ours = [f for f in traceback.extract_tb(error.__traceback__) if str(ROOT) in f.filename]
            place = f"{Path(ours[-1].filename).relative_to(ROOT)}:{ours[-1].lineno}"
            if place not in found:
                found.add(place)
                kept = path.rename(folder / f"{count}.json")
                print(f"{kept}: {place}: {error!r:.120}\n    {ours[-1].line}", flush=True)
    signal.alarm(0)
    print(f"{count:,} damaged files; crashes in {len(found)} places")
    if not found:
        shutil.rmtree(folder)
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())

"""What the benchmarks share: recording a run, and printing results beside their targets."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import wsiprof
from wsiprof.engine.planning.prepare import PreparedSlide, SlideRequest, prepare_slide
from wsiprof.settings import Settings

PIPELINES = Path(__file__).resolve().parent / "pipelines"


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--keep", type=Path, help="save the sessions in this folder")
    return arguments


def record(
    name: str,
    flags: Sequence[object],
    keep: Path | None,
    env: dict[str, str] | None = None,
    during: Callable[[Path], AbstractContextManager] = nullcontext,
    verb: str = "record",
    cores: int | None = None,
) -> wsiprof.Session:
    """`during` is entered, with the session's path, while the recording runs."""
    folder = keep or Path(tempfile.mkdtemp(prefix="wsiprof-benchmark-"))
    folder.mkdir(parents=True, exist_ok=True)
    out = folder.absolute() / f"{name}.json"
    out.unlink(missing_ok=True)
    command = [sys.executable, "-m", "wsiprof", verb, "--out", out, *map(str, flags)]
    if cores:
        command = ["taskset", "-c", ",".join(map(str, first_cores(cores))), *command]
    with tempfile.TemporaryFile("w+") as printed:
        process = subprocess.Popen(
            command, env=os.environ | (env or {}), stdout=printed, stderr=printed
        )
        with process, during(out):
            process.wait()
        if process.returncode:
            printed.seek(0)
            sys.exit(f"{name} failed with code {process.returncode}:\n{printed.read()}")
    return wsiprof.load(out)


def first_cores(count: int) -> list[int]:
    return sorted(os.sched_getaffinity(0))[:count]


@contextmanager
def cohort(slide: Path, copies: int = 4) -> Iterator[Path]:
    """A folder that holds the slide under several names."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(copies):
            Path(folder, f"{number}{slide.suffix}").symlink_to(slide.absolute())
        yield Path(folder)


def gpu_flags(model: str) -> list[object]:
    """The settings for which the speed targets are stated."""
    return ["--model", model, "--weights", "random", "--device", "cuda", "--precision", "fp16"]


def counted_rate(session: wsiprof.Session) -> float:
    """Tiles a second with the first slide's opening counted, which the steady rate leaves out."""
    opening = session.run["slides"][0]["tiling_ns"] / 1e9
    return session.summary["tiles"] / (opening + session.summary["phases"]["steady"])


def block_of(session: wsiprof.Session) -> str:
    return f"{session.run['slides'][0]['block'][0]} px"


class Results:
    """A Markdown table, printed a row at a time. The exit code is 1 if a target is missed."""

    def __init__(self, *headings: str) -> None:
        self._missed = False
        self._print(*headings, "Target")
        self._print(*["---"] * (len(headings) + 1))

    def add(self, *cells: object, target: str = "", met: bool = True) -> None:
        self._missed |= not met
        self._print(*cells, target and f"{target}: {'met' if met else 'MISSED'}")

    def finish(self, session: wsiprof.Session) -> int:
        machine = session.run["machine"]
        gpu = f"{machine['gpu']['name']}, " if machine["gpu"] else ""
        torch = machine["libraries"].get("torch")
        print(
            f"\nRecorded on {gpu}{machine['usable_cores']} cores of {machine['cpu']}, torch {torch}"
        )
        return self.exit_code

    @property
    def exit_code(self) -> int:
        return int(self._missed)

    @staticmethod
    def _print(*cells: object) -> None:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def tile(slide: Path) -> PreparedSlide:
    """The slide as the engine tiles it by default."""
    return prepare_slide(SlideRequest(0, str(slide), Settings(), 224, 256, 1, None))

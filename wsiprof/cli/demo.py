"""`wsiprof demo`: a run on a generated slide."""

from dataclasses import replace
from pathlib import Path

from wsiprof.cli.generated import generated_slide
from wsiprof.cli.record import run_headless
from wsiprof.cli.terminal import has_terminal
from wsiprof.cli.watch import run_and_watch
from wsiprof.config import Settings


def run_demo(settings: Settings, out: Path | None, theme: str | None) -> int:
    # Looping to a fixed time makes it last as long on an H100 as on a laptop.
    settings = replace(settings, slide=("generated",), weights="random", loop=True, share="off")
    settings.check()
    settings = replace(settings, slide=(str(generated_slide("synthetic.tiff")),))
    return run_and_watch(settings, out, theme) if has_terminal() else run_headless(settings, out)

"""`wsiprof demo`: a run on a generated slide."""

import sys
from dataclasses import replace
from pathlib import Path

import platformdirs

from wsiprof import __version__
from wsiprof.cli.record import run_headless
from wsiprof.cli.terminal import has_terminal
from wsiprof.cli.watch import run_and_watch
from wsiprof.config import Settings
from wsiprof.errors import InputError, first_line


def run_demo(settings: Settings, out: Path | None, theme: str | None) -> int:
    # Kept in the cache, since a recording that is left running outlives this process.
    slide = platformdirs.user_cache_path("wsiprof") / __version__ / "synthetic.tiff"
    # Looping to a fixed time makes it last as long on an H100 as on a laptop.
    settings = replace(settings, slide=(str(slide),), weights="random", loop=True)
    settings.check()
    if not slide.exists():
        from wsiprof.engine.synthetic import write_synthetic_slide

        print("Generating a synthetic slide...", file=sys.stderr)
        try:
            slide.parent.mkdir(parents=True, exist_ok=True)
            write_synthetic_slide(slide)
        except OSError as error:
            raise InputError(
                f"cannot write {slide}: {first_line(error)}; point XDG_CACHE_HOME elsewhere"
            ) from None
    return run_and_watch(settings, out, theme) if has_terminal() else run_headless(settings, out)

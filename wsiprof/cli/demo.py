"""`wsiprof demo`: a run on a generated slide."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from wsiprof.cli.demo_slides import generated_slide
from wsiprof.cli.record import run_headless
from wsiprof.cli.terminal import has_terminal
from wsiprof.cli.tui import run_and_watch
from wsiprof.errors import InputError, first_line
from wsiprof.settings import Settings
from wsiprof.system.atomic import written_whole
from wsiprof.units import printable

_BLOCKS = (256, 512, 1024, 2048, 4096)


def run_demo(settings: Settings, out: Path | None, theme: str | None, block: int = 256) -> int:
    # Looping to a fixed time makes it last as long on an H100 as on a laptop.
    settings = replace(settings, slide=("generated",), weights="random", loop=True, share="off")
    settings.check()
    settings = replace(settings, slide=(str(_slide(block)),))
    return run_and_watch(settings, out, theme) if has_terminal() else run_headless(settings, out)


def save_slide(path: Path, block: int, force: bool) -> int:
    if os.path.lexists(path) and not force:
        raise InputError(f"{path} exists; choose another name, or replace it with --force")
    try:
        with written_whole(path) as partial:
            shutil.copyfile(_slide(block), partial)
    except OSError as error:
        raise InputError(f"cannot write {path}: {first_line(error)}; choose another name") from None
    print(f"Wrote {printable(str(path))}", file=sys.stderr)
    return 0


def _slide(block: int) -> Path:
    if block not in _BLOCKS:
        raise InputError(f"--block must be one of {', '.join(map(str, _BLOCKS))}, not {block}")
    name = "synthetic.tiff" if block == 256 else f"synthetic-{block}.tiff"
    return generated_slide(name, block=block)

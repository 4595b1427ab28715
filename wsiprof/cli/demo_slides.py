"""Generated slides. They are kept in the cache, since a recording can outlive its command."""

import sys
from pathlib import Path

import platformdirs

from wsiprof import __version__
from wsiprof.errors import InputError, first_line


def generated_slide(name: str, scale: int = 1, anew: bool = False, block: int = 256) -> Path:
    slide = platformdirs.user_cache_path("wsiprof") / __version__ / name
    if anew or not slide.exists():
        from wsiprof.engine.slides.synthetic import write_synthetic_slide

        print("Generating a synthetic slide...", file=sys.stderr)
        try:
            slide.parent.mkdir(parents=True, exist_ok=True)
            write_synthetic_slide(slide, scale, block)
        except OSError as error:
            raise InputError(
                f"cannot write {slide}: {first_line(error)}; point XDG_CACHE_HOME elsewhere"
            ) from None
    return slide

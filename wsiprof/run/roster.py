"""Which of the slides that were named this recording does, and on which devices."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wsiprof.config import Settings
from wsiprof.errors import InputError
from wsiprof.events.facts import Resume, Run, Sample, Share
from wsiprof.probes.cuda_count import visible_gpus
from wsiprof.run.embeddings_folder import check_folder
from wsiprof.run.shares import find_share
from wsiprof.slide_files import EXTENSIONS, SlideEntry
from wsiprof.slide_list import gather_slides

#: Each takes a kilobyte of the session's head, which is read whole.
MAX_SLIDES = 50_000


@dataclass(frozen=True)
class Roster:
    """`devices` has one for each lane, or is empty where the engine is to choose."""

    slides: list[SlideEntry]
    devices: list[str]
    share: Share | None = None
    sample: Sample | None = None
    resume: Resume | None = None


def draw_up(settings: Settings) -> Roster:
    cohort = gather_slides(settings)
    share = find_share(settings.share, cohort)
    slides = cohort[share.rank :: share.count] if share else cohort
    sample = resume = None
    if settings.sample:
        slides, sample = _take_sample(slides, settings.sample)
    if (folder := settings.embeddings) is not None:
        check_folder(folder, slides, settings)
        if settings.resume:
            from wsiprof.engine.resume import find_finished

            slides, resume = find_finished(folder, slides, settings)
    if len(slides) > MAX_SLIDES:
        raise InputError(
            f"{len(slides):,} slides are over the limit of {MAX_SLIDES:,} for one session; divide"
            " them with --share or a job array"
        )
    return Roster(slides, _devices(settings.device)[: max(1, len(slides))], share, sample, resume)


def overlooked_folders(run: Run) -> Iterator[str]:
    """A line for each --slide folder that has more slides one folder down."""
    named = [] if run.settings.get("manifest") else run.settings.get("slide", [])
    given = {Path(path).absolute() for path in named}
    for folder in filter(Path.is_dir, sorted(given)):
        with suppress(OSError):
            below = (path for path in folder.glob("*/*") if path.name.lower().endswith(EXTENSIONS))
            if left := next((path for path in below if not {path, path.parent} & given), None):
                yield f"subfolders are not searched, so {left} is left out; give its folder too"


def _devices(asked: str | None) -> list[str]:
    if asked != "all":
        return asked.split(",") if asked and "," in asked else []
    if not (count := visible_gpus()):
        raise InputError("cannot use --device all: CUDA sees no GPU; use --device cpu")
    return [f"cuda:{number}" for number in range(count)]


def _take_sample(slides: list[SlideEntry], count: int) -> tuple[list[SlideEntry], Sample]:
    """Evenly spaced in order of size, so that small and large slides are both in it."""
    sizes = dict.fromkeys(slides, 0)
    for slide in slides:
        with suppress(OSError):
            sizes[slide] = Path(slide.path).stat().st_size
    by_size = sorted(filter(sizes.get, slides), key=sizes.__getitem__) or slides
    count = min(count, len(by_size))
    chosen = {by_size[(2 * n + 1) * len(by_size) // (2 * count)] for n in range(count)}
    sample = Sample(slides=len(by_size), file_bytes=sum(sizes.values()))
    return [slide for slide in slides if slide in chosen], sample

"""Which of the slides that were named this recording does, and on which devices."""

import hashlib
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from wsiprof.errors import InputError
from wsiprof.events.facts import Resume, Sample, Share
from wsiprof.inputs.slide_claims import Claims
from wsiprof.inputs.slide_list import gather_slides
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.inputs.slide_stamps import file_stamp
from wsiprof.per_model import folder_name, per_model
from wsiprof.probes.cuda_count import visible_gpus
from wsiprof.protocol import ToolFile
from wsiprof.record.like import with_tools_defaults
from wsiprof.record.shares import ARRAY, find_launch, find_share
from wsiprof.settings import Role, Settings, settings_with

#: Each takes a kilobyte of the session's head, which is read whole.
MAX_SLIDES = 50_000


@dataclass(frozen=True)
class Workset:
    """`devices` has one for each lane, or is empty where the engine is to choose.

    `others` are the slides of other ranks' shares, which are taken too where `claims` allow it.
    With no `share`, the claims only keep another task's slide from having the same id.
    """

    settings: Settings
    slides: list[SlideEntry]
    others: list[SlideEntry]
    devices: list[str]
    notices: list[str]
    share: Share | None = None
    claims: Claims | None = None
    sample: Sample | None = None
    resume: Resume | None = None
    to_check: Sequence[ToolFile] = ()


def choose_slides(settings: Settings, out_folder: Path) -> Workset:
    notices: list[str] = []
    cohort = gather_slides(settings, notices)
    settings = with_tools_defaults(settings, cohort)
    _check_models(settings)
    slides, others, claims = cohort, [], None
    if share := find_share(settings.share, cohort):
        slides, others = cohort[share.rank :: share.count], _relief_order(cohort, share)
        if settings.sample or settings.loop:  # These only time slides, and never finish one.
            share = msgspec.structs.replace(share, launch=None)
        claims = _claims(share, settings, out_folder)
    elif settings.embeddings is not None and settings.share == "auto":
        # A task with one slide shares nothing, but its slide's id may be another task's too.
        claims = _claims(find_launch(cohort), settings, out_folder)
    sample = resume = None
    if settings.sample:
        slides, sample = _take_sample(slides, settings.sample)
    if settings.embeddings is not None:
        from wsiprof.record.embeddings_folder import check_folder, folder_notices  # Loads HDF5.

        shared = claims if share else None
        wanted = [*slides, *others] if shared else slides
        for each in per_model(settings):
            check_folder(each.embeddings or "", wanted, each, shared)
        notices += folder_notices(settings)
        if settings.resume:
            finished, doubtful, resume = _find_finished(wanted, settings, shared)
            # Those in doubt go first, while no model is waiting for the next slide.
            slides = sorted(slides, key=lambda slide: slide.id not in doubtful)
            slides, others = (
                [s for s in each if s.id not in finished] for each in (slides, others)
            )
    if len(slides) > MAX_SLIDES:
        raise InputError(
            f"{len(slides):,} slides are over the limit of {MAX_SLIDES:,} for one session; divide"
            " them with --share or a job array"
        )
    devices = _devices(settings.device)[: max(1, len(slides) + (len(others) if claims else 0))]
    to_check = []
    if settings.check_against or (settings.like and settings.resume):
        from wsiprof.record.tool_files import files_to_check

        to_check = files_to_check(settings, cohort)
    return Workset(
        settings, slides, others, devices, notices, share, claims, sample, resume, to_check
    )


def _check_models(settings: Settings) -> None:
    names = Counter(folder_name(each.model) for each in per_model(settings))
    if (most := names.most_common(1)[0])[1] > 1:
        raise InputError(f"{most[0]} is named twice, and has one folder; give it a second run")


def _claims(share: Share | None, settings: Settings, out_folder: Path) -> Claims | None:
    if not (share and share.launch):
        return None
    home = str(Path(settings.embeddings or out_folder).absolute())
    deciding = settings_with(Role.MODEL | Role.TILES | Role.SPACING | Role.AMOUNT)
    values = [getattr(settings, name) for name in deciding]
    files = [path for path in settings.input_files if path != settings.manifest]
    # Not the dates, as each machine may have its own copy.
    sizes = [stamp and stamp[0] for stamp in map(file_stamp, files)]
    digest = hashlib.sha256(repr([values, sizes]).encode())
    task = (share.launch, share.rank, share.count, uuid.uuid4().hex[:12])
    return Claims(home, *task, digest.hexdigest()[:16], share.launcher.startswith(ARRAY))


def _relief_order(cohort: list[SlideEntry], share: Share) -> list[SlideEntry]:
    """The other ranks' slides, from the end that they will reach last."""
    numbers = (n for n in reversed(range(len(cohort))) if n % share.count != share.rank)
    return [cohort[number] for number in numbers]


def _find_finished(
    slides: list[SlideEntry], settings: Settings, claims: Claims | None
) -> tuple[set[str], set[str], Resume]:
    """A slide is finished once every model has done it."""
    from wsiprof.engine.outputs.resume import find_finished

    found = [
        find_finished(Path(each.embeddings or ""), slides, each) for each in per_model(settings)
    ]
    finished = set.intersection(*(each.finished for each in found))
    doubtful = set.intersection(*(each.finished | each.doubtful for each in found)) - finished
    skipped, own = len(finished), 0
    if claims:
        # What other tasks of this launch have done is in their own sessions.
        holders = [claims.holder(slide) for slide in slides if slide.id in finished]
        own = holders.count(claims.rank)
        skipped = holders.count(None) + own
    examples = [path for each in found for path in each.examples.values()]
    return (
        finished,
        doubtful,
        Resume(skipped=skipped, doubtful=len(doubtful), examples=examples, own=own),
    )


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

"""Whether coordinates that name another slide are for a renamed one, or are a mix-up."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from wsiprof.engine.slides.header import SlideHeader
from wsiprof.engine.slides.open import file_fingerprint, fingerprint
from wsiprof.engine.tiling.coords.coordinates import Coordinates
from wsiprof.errors import InputError
from wsiprof.inputs.coords_and_masks import COORDINATES
from wsiprof.inputs.dicom_series import series_of
from wsiprof.inputs.slide_files import files_by_id, names_of, original_of
from wsiprof.inputs.slide_list import gather_slides
from wsiprof.inputs.slide_names import EXTENSIONS, SlideEntry, id_key, slide_id
from wsiprof.settings import Settings


def check_identity(
    found: Coordinates, header: SlideHeader, id: str, settings: Settings
) -> list[str]:
    """Slides get renamed, so for timing, a size that matches outweighs a name that no other slide
    has. For embeddings it does not, since a scanner may give every slide the same size.
    """
    claims, file = found.claims, Path(found.path).name
    if claims.fingerprint and _has_fingerprint(header, claims.fingerprint):
        return []
    # A file that names no slide may still be called after one.
    endings = filter(file.lower().endswith, COORDINATES.endings)
    names = [id_key(name) for name in claims.names or [file[: -len(end)] for end in endings]]
    foreign = bool(names) and set(names).isdisjoint(names_of(SlideEntry(header.path, id)))
    taken = foreign and any(_differs(other, header) for other in _named(names, header, settings))
    sized = claims.fingerprint or claims.size or (found.geometry and claims.level_size)
    name = claims.names[0][:200] if claims.names else None
    if foreign and name is not None and (taken or not sized or settings.embeddings):
        raise InputError(
            f"{found.path} is for the slide {name!r}, not {id!r}; give this slide's coordinates,"
            " or if it is that slide, list it with that sample_id in a --manifest"
        )
    if claims.fingerprint:
        doubt = f"was made from another file than {header.name}"
        remedy = "if it is the same scan, remove the file's attribute slide_fingerprint"
    elif foreign and name is not None:
        return [f"{file} names the slide {name!r}, not {id!r}; it is used, as their sizes match"]
    elif taken:
        doubt = f"is named after another slide than {header.name}"
        remedy = f"if it is for this one, name it after {id!r}"
    else:
        return []
    if settings.embeddings:
        raise InputError(f"{found.path} {doubt}; give this slide's coordinates, or {remedy}")
    return [f"{file} {doubt}; its tiles fit and are used"]


def _has_fingerprint(header: SlideHeader, claimed: str) -> bool:
    """Any file of a DICOM series may have been the one that was named."""
    series = series_of(header.path)
    with suppress(OSError):
        for path in series.files if series else [header.path]:
            if file_fingerprint(path, Path(path).stat().st_size) == claimed:
                return True
    return False


def _named(names: list[str], header: SlideHeader, settings: Settings) -> Iterable[Path]:
    """The slides beside this one or in the run that a folder would give files of these `names`."""
    folder = original_of(header.path).parent
    places = {name: getattr(settings, name) for name in ("manifest", "embeddings", "stage")}
    in_run = _run_slides(Settings(slide=settings.slide, **places), Path.cwd())
    for name in names:
        yield from map(Path, in_run.get(name, ()))
        yield folder / Path(name + Path(header.path).suffix).name
        with suppress(InputError):
            beside = files_by_id(str(folder), EXTENSIONS)
            for key in {name, slide_id(name)}:
                entries = (SlideEntry(file, key) for file in beside.get(key, ()))
                yield from (folder / each.path for each in entries if name in names_of(each))


@lru_cache(1)
def _run_slides(places: Settings, cwd: Path) -> dict[str, list[str]]:
    """Paths by each of their names. `cwd` is what relative arguments depend on."""
    paths: dict[str, list[str]] = {}
    with suppress(InputError):
        for entry in gather_slides(places):
            for name in set(names_of(entry)):
                paths.setdefault(name, []).append(entry.path)
    return paths


def _differs(other: Path, header: SlideHeader) -> bool:
    """A link to this slide, or a copy of it, is the same slide."""
    try:
        if not other.is_file() or other.samefile(header.path):
            return False
        size = other.stat().st_size
    except (OSError, ValueError):  # The name is any text.
        return False
    with suppress(OSError):
        return size != header.file_bytes or file_fingerprint(str(other), size) != fingerprint(
            header
        )
    return True

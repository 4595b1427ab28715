"""Version 0.1 took each file of a DICOM series for a slide, and embedded it under its own name."""

from contextlib import suppress
from pathlib import Path

from wsiprof.engine.outputs.labels import Labels
from wsiprof.engine.outputs.layout import OUTDATED, OutputLayout, set_aside
from wsiprof.engine.slides.open import file_fingerprint
from wsiprof.errors import InputError
from wsiprof.inputs.slide_files import files_of
from wsiprof.inputs.slide_names import slide_id


def set_aside_doubles(folder: Path, layout: OutputLayout, slide: str, id: str) -> list[str]:
    """Once the slide has a whole file under its `id`. Returns what to tell the user."""
    notices = []
    for part in (part for part in files_of(slide) if part.suffix.lower() == ".dcm"):
        path = layout.path(folder, name := slide_id(str(part)))
        with suppress(OSError, InputError):
            labels = layout.read_labels(path)
            if name != id and not labels.vouched and is_made_from(labels, part):
                set_aside(layout, path, folder)
                notices.append(f"{path} is of the slide {id}, so it was moved to {OUTDATED}/")
    return notices


def is_made_from(labels: Labels, file: Path) -> bool:
    with suppress(OSError):
        return labels.fingerprint == file_fingerprint(str(file), file.stat().st_size)
    return False

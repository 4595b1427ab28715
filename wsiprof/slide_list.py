"""The slides of a run, from --slide and --manifest."""

from wsiprof.config import Settings
from wsiprof.slide_files import SlideEntry, find_slides, slide_id


def gather_slides(settings: Settings) -> list[SlideEntry]:
    return [SlideEntry(path, slide_id(path)) for path in find_slides(settings.slide)]

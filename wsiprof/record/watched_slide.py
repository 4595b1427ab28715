"""The description of a slide that somebody else's job reads."""

from typing import Any

from wsiprof.events.facts import Slide
from wsiprof.inputs.slide_names import slide_id

_UNKNOWN = (
    *("file_bytes", "fingerprint", "tiles", "batches", "coords_sha256"),
    *("blocks_refusal", "blocks_tile_ns", "tiling_ns"),
)


def watched_slide(path: str, slide_mpp: float | None, downsample: float, **known: Any) -> Slide:
    """`known` are the other fields of a `Slide` that a header and a read can tell."""
    known |= dict.fromkeys(_UNKNOWN)
    return Slide(
        id=slide_id(path),
        path=path,
        synthetic=False,
        slide_mpp=slide_mpp,
        tile_mpp=slide_mpp and slide_mpp * downsample,
        downsample=downsample,
        supertile=1,
        **known,
    )

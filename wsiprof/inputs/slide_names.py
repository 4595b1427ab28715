"""What a slide's name says: its format and its id."""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

# Longest first, so that ".ome.tiff" wins over ".tiff".
EXTENSIONS = (
    *(".ome.tiff", ".ome.tif", ".svslide", ".tiff", ".ndpi", ".mrxs"),
    *(".tif", ".svs", ".scn", ".bif", ".vms", ".vmu", ".dcm", ".czi", ".avs"),
    # These have no ".ome" form here, so `a.ome.btf` keeps the id `a.ome`.
    *(".qptiff", ".ptiff", ".ptif", ".btf", ".tf2", ".tf8"),
)
UNREAD_FORMATS = {
    ".vsi": "Olympus VSI",
    ".oir": "Olympus OIR",
    ".isyntax": "Philips iSyntax",
    ".i2syntax": "Philips iSyntax",
    ".kfb": "KFBIO KFB",
    ".sdpc": "Sqray SDPC",
    ".mdsx": "Motic MDSX",
    ".mds": "Motic MDS",
    ".vmic": "PreciPoint VMIC",
    ".ims": "Imaris IMS",
    ".tmap": "UNIC TMAP",
    ".nd2": "Nikon ND2",
    ".lif": "Leica LIF",
    ".zvi": "Zeiss ZVI",
    ".ome.zarr": "OME-Zarr",
}
WRAPPINGS = {
    **dict.fromkeys((".partial", ".part", ".crdownload"), "an unfinished download; finish it"),
    **dict.fromkeys((".gz", ".zip"), "a compressed slide; unpack it"),
}
# What is wrong with each kind of file that is not read, and the way out.
_UNREAD = {
    **{
        ending: f"in the {kind} format, which wsiprof cannot read; convert it to a pyramidal RGB"
        " OME-TIFF or a tiled JPEG TIFF"
        for ending, kind in UNREAD_FORMATS.items()
    },
    **{ending + outer: problem for ending in EXTENSIONS for outer, problem in WRAPPINGS.items()},
}
_UNREAD_ENDINGS = tuple(_UNREAD)
#: Of every slide, whether or not it can be read.
SLIDE_ENDINGS = (*EXTENSIONS, *_UNREAD)
#: What follows a slide's id in the name of its mask. Longest first.
MASK_LABELS = ("_tissue_mask", "_tissue", "_mask", "-mask", ".mask")
# pathlib leaves one slash of the two, and a drive has one letter.
_URL = re.compile(r"([a-z][a-z0-9+.-]+):/", re.I)


@dataclass(frozen=True)
class SlideEntry:
    """A slide of a run, with what its row in a slide list says. `id` names its outputs."""

    path: str
    id: str
    slide_mpp: float | None = None
    mask: str | None = None


def slide_id(path: str) -> str:
    """The file name less its format's extension."""
    name = Path(path).name
    known = next(filter(name.lower().endswith, SLIDE_ENDINGS), None)
    return name[: -len(known)] if known else Path(name).stem


def unread_format(path: str) -> str | None:
    """What the slide is and what to do about it, if its name says that it cannot be read."""
    if not (name := path.rstrip("/").lower()).endswith(_UNREAD_ENDINGS):
        return None
    return _UNREAD[next(filter(name.endswith, _UNREAD_ENDINGS))]


def id_key(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems with it."""
    return unicodedata.normalize("NFC", name)


def url_refusal(name: str) -> str | None:
    """What to say if `name` is a URL. Its host and query are left out, as they may hold secrets."""
    if not (url := _URL.match(name)) or os.path.lexists(name):
        return None
    file = name.partition("?")[0].rpartition("/")[2].rpartition("@")[2]
    return (
        f"{url[1]}://.../{file[:200]} is a URL, and URLs are not read; download the file or mount"
        " its storage, and give the local path"
    )

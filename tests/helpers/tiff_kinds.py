"""One picture, stored in each of the ways that TIFFs in the wild store theirs."""

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from support import stained

WIDTH, HEIGHT = 150, 110
RGB = stained(WIDTH, HEIGHT)
GREY = RGB[..., 0]
ALPHA = np.clip(np.arange(WIDTH) * 4 - 100, 0, 255).astype(np.uint8) + np.zeros_like(GREY)
RGBA = np.dstack([RGB, ALPHA])
COLOURS = np.random.default_rng(0).integers(0, 1 << 16, (3, 256), np.uint16)
APERIO = "Aperio Image Library\n150x110|MPP = 0.25"


def _as(mode, pixels):
    return np.asarray(Image.fromarray(pixels).convert(mode))


def _turned(orientation, **options):
    return RGB, {"extratags": [(274, "H", 1, orientation)], **options}


_JPEG = {"compression": "jpeg"}
_RGB_JPEG = {**_JPEG, "compressionargs": {"outcolorspace": "rgb"}}
_PLANAR = {"photometric": "rgb", "planarconfig": "separate"}
_LOSSLESS = {"compressionargs": {"reversible": True}}
# Those that OpenSlide reads when they are tiled.
OPENSLIDE_KINDS = {
    "jpeg": (RGB, _JPEG),
    "rgb jpeg": (RGB, _RGB_JPEG),
    "grey jpeg": (GREY, _JPEG),
    "planar jpeg": (RGB.transpose(2, 0, 1), _PLANAR | _JPEG),
    "aperio j2k rgb": (RGB, {"compression": 33005, "description": APERIO}),
    "aperio j2k ycbcr": (_as("YCbCr", RGB), {"compression": 33003, "description": APERIO}),
    "raw": (RGB, {"compression": None}),
    "lzw": (RGB, {"compression": "lzw", "predictor": True}),
    "zstd": (RGB, {"compression": "zstd"}),
    "planar": (RGB.transpose(2, 0, 1), _PLANAR),
    "grey": (GREY, {}),
    "white is zero": (GREY, {"photometric": "miniswhite"}),
    "palette": (GREY, {"photometric": "palette", "colormap": COLOURS}),
    "rgba": (RGBA, {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
    "premultiplied": (_as("RGBa", RGBA), {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
    "jpeg orientation 3": _turned(3, **_JPEG),
    "orientation 5": _turned(5),
}
KINDS = OPENSLIDE_KINDS | {
    "grey jpeg orientation 3": (GREY, _turned(3, **_JPEG)[1]),
    **{f"orientation {value}": _turned(value) for value in range(2, 9)},
    "webp": (RGB, {"compression": "webp", "compressionargs": {"lossless": True}}),
    "j2k": (RGB, {"compression": "jpeg2000", **_LOSSLESS}),
    "bio-formats j2k": (RGB, {"compression": 33003, **_LOSSLESS}),
    "raw planar": (RGB.transpose(2, 0, 1), _PLANAR | {"compression": None}),
    "grey and alpha": (np.dstack([GREY, ALPHA]), {"extrasamples": ["unassalpha"]}),
    "bilevel": (GREY > 200, {"photometric": "minisblack"}),
}


def write_kind(path, kind, **layout):
    pixels, options = KINDS[kind]
    tifffile.imwrite(path, pixels, **{"compression": "zlib", "metadata": None, **options, **layout})
    return path


def retag(path, **values):
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in values.items():
            tag = file.pages[0].tags[name]
            tag.overwrite(value, dtype=4 if np.max(value) > 0xFFFF and tag.dtype == 3 else None)
    return path


def write_streams(path, streams, shape, block, **options):
    """A JPEG TIFF whose blocks are these bytes."""
    options = {"compression": "jpeg", "metadata": None, **options}
    tifffile.imwrite(path, iter(streams), shape=shape, dtype="uint8", tile=block, **options)
    return path


def jpeg_of(pixels, **options):
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=90, **options))

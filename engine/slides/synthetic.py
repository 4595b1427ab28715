"""A generated slide that looks enough like H&E to tile, for `demo` and `bench`."""

from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from wsiprof.engine.slides.header import SYNTHETIC_MARK, Pixels
from wsiprof.system.atomic import written_whole

WIDTH, HEIGHT, BLOCK, MPP = 16384, 10240, 256, 0.5
_DOWNSAMPLES = (1, 4, 16)
_TEXTURE = 1024
_GLASS, _EOSIN, _HAEMATOXYLIN = np.array([(243, 243, 244), (232, 146, 190), (84, 42, 136)])
_STAIN_GRADES = 6
# Centre and radii of each piece of tissue, as shares of the slide's width and height.
_SECTIONS = ((0.30, 0.47, 0.24, 0.38), (0.75, 0.33, 0.17, 0.24), (0.71, 0.77, 0.15, 0.14))


def write_synthetic_slide(path: Path, scale: int = 1, block: int = BLOCK) -> None:
    """Write the slide, whole or not at all. It is the same every time."""
    random = np.random.default_rng(0)
    textures = _textures(random)
    tissue, grades = _anatomy(random, scale)
    with written_whole(path) as partial, tifffile.TiffWriter(partial) as file:
        for downsample in _DOWNSAMPLES:
            per_cm = 1e4 / (MPP * downsample)
            file.write(
                _blocks(textures, tissue, grades, downsample, block),
                shape=(scale * HEIGHT // downsample, scale * WIDTH // downsample, 3),
                dtype="uint8",
                tile=(block, block),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                resolution=(per_cm, per_cm),
                resolutionunit="CENTIMETER",
                subfiletype=int(downsample > 1),
                description=SYNTHETIC_MARK,
                metadata=None,
            )


def _noise(
    random: np.random.Generator, shape: tuple[int, int], grain: float
) -> NDArray[np.float32]:
    """Smooth noise of unit variance that repeats without seams."""
    fy, fx = np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])
    spectrum = np.fft.rfft2(random.standard_normal(shape)) * np.exp(-(fx**2 + fy**2) * grain**2)
    field = np.fft.irfft2(spectrum, shape)
    return np.asarray(field / field.std(), np.float32)


def _textures(random: np.random.Generator) -> list[Image.Image]:
    """Fibres and nuclei, from sparse to crowded."""
    shape = (_TEXTURE, _TEXTURE)
    fibres = np.clip(0.8 + 0.22 * _noise(random, shape, 14), 0, 1)[..., None]
    stroma = (_GLASS + fibres * (_EOSIN - _GLASS)).astype(np.float32)
    cells = _noise(random, shape, 22)[..., None]
    contrast = (_HAEMATOXYLIN - stroma).astype(np.float32)
    return [
        Image.fromarray((stroma + np.clip(4 * (cells - cut), 0, 0.9) * contrast).astype(np.uint8))
        for cut in np.linspace(2.0, 0.0, _STAIN_GRADES).tolist()
    ]


def _anatomy(random: np.random.Generator, scale: int) -> tuple[NDArray[np.bool_], Pixels]:
    """Where the tissue is, at the smallest level; and which texture each 256 px square has."""
    shape = (scale * HEIGHT // _DOWNSAMPLES[-1], scale * WIDTH // _DOWNSAMPLES[-1])
    y, x = np.linspace(0, 1, shape[0])[:, None], np.linspace(0, 1, shape[1])
    distance = np.min([np.hypot((x - a) / w, (y - b) / h) for a, b, w, h in _SECTIONS], axis=0)
    density = _noise(random, (scale * HEIGHT // BLOCK, scale * WIDTH // BLOCK), 9)
    grades = np.clip(2 + 1.6 * density, 0, _STAIN_GRADES - 1).astype(np.uint8)
    return distance + 0.07 * _noise(random, shape, 110) < 1, grades


def _blocks(
    textures: list[Image.Image],
    tissue: NDArray[np.bool_],
    grades: Pixels,
    downsample: int,
    block: int,
) -> Iterator[bytes]:
    reduced = np.stack([np.asarray(texture.reduce(downsample)) for texture in textures])
    height, width = (blocks * BLOCK // downsample for blocks in grades.shape)
    period = _TEXTURE // downsample
    encoded: dict[tuple[object, ...], bytes] = {}
    for top in range(0, height, block):
        for left in range(0, width, block):
            ys = np.minimum(np.arange(top, top + block), height - 1)
            xs = np.minimum(np.arange(left, left + block), width - 1)
            cell = _DOWNSAMPLES[-1] // downsample
            mask = tissue[ys // cell][:, xs // cell]
            grade = grades[ys * downsample // BLOCK][:, xs * downsample // BLOCK]
            # Most blocks repeat, and encoding each kind once keeps this to about a second.
            key: tuple[object, ...] = (top, left)
            if not mask.any():
                key = ("glass",)
            elif downsample == 1 and block == BLOCK and mask.all():
                key = (top % period, left % period, int(grade[0, 0]))
            if key not in encoded:
                pixels = reduced[grade, ys[:, None] % period, xs % period]
                pixels[~mask] = _GLASS
                encoded[key] = bytes(imagecodecs.jpeg8_encode(pixels, level=80, subsampling="420"))
            yield encoded[key]

"""Makes the benchmarks' slides: a disc of real tissue on glass, as a pyramidal JPEG TIFF.

The tissue is one patch of the source slide, repeated. The default patch is a dense part of
OpenSlide's CMU-1-Small-Region.svs, which is the source behind docs/performance.md.
"""

import argparse
import io
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openslide
import tifffile
from PIL import Image

from wsiprof.system.cgroup import usable_cores

DOWNSAMPLES = (1, 4, 16)
CMU_PATCH = (900, 850, 608, 1312)
GLASS_GREY = 243
#: As a share of the slide's side.
TISSUE_RADIUS = 0.48
MICRONS_PER_CM = 10_000


@dataclass(frozen=True)
class Level:
    """`pattern` repeats across the level, and `side` and `block` are in its pixels."""

    pattern: np.ndarray
    side: int
    block: int
    quality: int

    def corners(self) -> list[tuple[int, int]]:
        """The top and left of each block, in the order in which a TIFF stores them."""
        return list(itertools.product(range(0, self.side, self.block), repeat=2))

    def jpeg_at(self, corner: tuple[int, int]) -> bytes:
        rows, columns = np.add.outer(corner, np.arange(self.block))
        height, width, _ = self.pattern.shape
        pixels = self.pattern[rows % height][:, columns % width]
        squared_distance = np.add.outer(self._off_centre(rows), self._off_centre(columns))
        pixels[squared_distance > TISSUE_RADIUS**2] = GLASS_GREY
        with io.BytesIO() as stream:
            Image.fromarray(pixels).save(stream, "JPEG", quality=self.quality, subsampling="4:2:0")
            return stream.getvalue()

    def _off_centre(self, positions: np.ndarray) -> np.ndarray:
        # Single precision halves the memory that a 4096 px block's distances take.
        return np.square(positions / self.side - 0.5).astype(np.float32)


def read_pattern(source: Path, patch: tuple[int, int, int, int]) -> Image.Image:
    """The patch beside its three reflections, whose edges match wherever the pattern repeats."""
    x, y, width, height = patch
    with openslide.OpenSlide(source) as slide:
        right, bottom = slide.dimensions
        if not (0 <= x < x + width <= right and 0 <= y < y + height <= bottom):
            raise ValueError(f"the patch is not inside its {right}x{bottom} px; give a --patch")
        tissue = np.asarray(slide.read_region((x, y), 0, (width, height)).convert("RGB"))
    return Image.fromarray(np.pad(tissue, ((0, height), (0, width), (0, 0)), mode="symmetric"))


def write_slide(
    pattern: Image.Image, out: Path, side: int, block: int, mpp: float, quality: int
) -> None:
    with (
        tifffile.TiffWriter(out, bigtiff=True) as writer,
        ThreadPoolExecutor(usable_cores()) as encoders,
    ):
        for downsample in DOWNSAMPLES:
            level = Level(
                np.asarray(pattern.reduce(downsample)), side // downsample, block, quality
            )
            writer.write(
                encoders.map(level.jpeg_at, level.corners()),
                shape=(level.side, level.side, 3),
                dtype=np.uint8,
                tile=(block, block),
                photometric="ycbcr",
                subsampling=(2, 2),
                compression="jpeg",
                subfiletype=tifffile.FILETYPE.REDUCEDIMAGE if downsample > 1 else 0,
                resolution=(MICRONS_PER_CM / (mpp * downsample),) * 2,
                resolutionunit=tifffile.RESUNIT.CENTIMETER,
                metadata=None,
            )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("source", type=Path, help="the slide that the tissue is taken from")
    parser.add_argument("out", type=Path, help="the TIFF to write")
    parser.add_argument("--size", type=int, default=16384, help="pixels a side, at level 0")
    parser.add_argument("--block", type=int, default=256, help="pixels a side of each block")
    parser.add_argument("--mpp", type=float, default=0.5, help="the spacing to state, in µm/px")
    parser.add_argument("--quality", type=int, default=75, help="JPEG quality")
    parser.add_argument(
        "--patch",
        type=int,
        nargs=4,
        default=CMU_PATCH,
        metavar=("X", "Y", "WIDTH", "HEIGHT"),
        help="the part of the source to repeat, in its level-0 pixels",
    )
    args = parser.parse_args(argv)
    if args.out.resolve() == args.source.resolve():
        parser.error("that would replace the source")
    try:
        pattern = read_pattern(args.source, args.patch)
    except (ValueError, openslide.OpenSlideError) as error:
        parser.error(f"{args.source}: {error}")
    write_slide(pattern, args.out, args.size, args.block, args.mpp, args.quality)


if __name__ == "__main__":
    main()

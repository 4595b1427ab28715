"""Makes a large Philips, DICOM or NDPI slide out of a small JPEG slide's blocks.

As with repeat_slide.py, each level is a patchwork of tissue. Philips and DICOM get the blocks as
they are. NDPI has another shape of block, so it gets their pixels, encoded as its scanners do.
"""

import argparse
import math
from itertools import cycle, islice
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from repeat_slide import DOWNSAMPLES, blocks_with_tissue, open_source
from vendor_formats import NdpiLevel, write_dicom_level, write_ndpi, write_philips

NDPI_INTERVAL = 4096, 8
NDPI_QUALITY = 90
_NDPI_PATCHWORK_ROWS = 8


def _grid(page: tifffile.TiffPage, side: int) -> tuple[int, int]:
    return math.ceil(side / page.tilelength), math.ceil(side / page.tilewidth)


def _repeated(blocks: list[bytes], grid: tuple[int, int]) -> list[bytes]:
    return list(islice(cycle(blocks), math.prod(grid)))


def philips(page: tifffile.TiffPage, args: argparse.Namespace) -> None:
    blocks, levels = blocks_with_tissue(page), []
    for downsample in DOWNSAMPLES:
        rows, columns = grid = _grid(page, args.size // downsample)
        padded = columns * page.tilewidth, rows * page.tilelength
        levels.append((downsample, padded, _repeated(blocks, grid)))
    rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
    write_philips(args.out, levels, page.tile[::-1], args.mpp, rgb, page.jpegtables)


def dicom(page: tifffile.TiffPage, args: argparse.Namespace) -> None:
    head = (page.jpegtables or b"\xff\xd8\xff\xd9")[:-2]
    frames = [head + block[2:] for block in blocks_with_tissue(page)]
    rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
    args.out.mkdir(parents=True, exist_ok=True)
    for number, downsample in enumerate(DOWNSAMPLES):
        side = args.size // downsample
        grid = _grid(page, side)
        corners = [(x * page.tilewidth, y * page.tilelength) for y, x in np.ndindex(grid)]
        write_dicom_level(
            args.out / f"{number}.dcm",
            (side, side),
            page.tile[::-1],
            _repeated(frames, grid),
            mpp=args.mpp * downsample,
            corners=corners if args.sparse else None,
            table=None if args.table == "none" else args.table,
            PhotometricInterpretation="RGB" if rgb else "YBR_FULL_422",
        )


def ndpi(page: tifffile.TiffPage, args: argparse.Namespace) -> None:
    blocks = [page.decode(b, 0, jpegtables=page.jpegtables)[0][0] for b in blocks_with_tissue(page)]
    pieces, (width, height) = cycle(blocks), NDPI_INTERVAL
    across = math.ceil(width / page.tilewidth)
    patchwork = np.vstack(
        [np.hstack(list(islice(pieces, across))) for _ in range(_NDPI_PATCHWORK_ROWS)]
    )
    levels = []
    for downsample in DOWNSAMPLES:
        side, edge = args.size // downsample, width // downsample
        strips = [
            bytes(imagecodecs.jpeg8_encode(strip.copy(), NDPI_QUALITY, subsampling="444"))
            for strip in patchwork[:, :edge].reshape(-1, height, edge, 3)
        ]
        places = np.ndindex(side // height, side // edge)
        chosen = [strips[(y + x * page.tilelength // height) % len(strips)] for y, x in places]
        levels.append(NdpiLevel((side, side), chosen))
    write_ndpi(args.out, levels, args.mpp)


def main(argv: list[str] | None = None) -> None:
    writers = {writer.__name__: writer for writer in (philips, dicom, ndpi)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("format", choices=writers)
    parser.add_argument("source", type=Path, help="a slide in tiled JPEG, such as an SVS")
    parser.add_argument("out", type=Path, help="the .tiff or .ndpi file, or a folder for DICOM")
    parser.add_argument("--size", type=int, default=32768, help="pixels a side, at level 0")
    parser.add_argument("--mpp", type=float, default=0.5, help="µm/px at level 0")
    parser.add_argument("--sparse", action="store_true", help="DICOM: give each frame's position")
    tables = ("basic", "extended", "none")
    parser.add_argument("--table", choices=tables, default="extended", help="DICOM: of offsets")
    args = parser.parse_args(argv)
    if args.format == "ndpi" and args.size % NDPI_INTERVAL[0]:
        parser.error(f"the size of an NDPI slide must be a multiple of {NDPI_INTERVAL[0]}")
    with open_source(parser, args) as source:
        page = source.pages.first
        if not page.is_tiled or page.compression != tifffile.COMPRESSION.JPEG:
            parser.error(f"{args.source} is not stored in JPEG blocks")
        writers[args.format](page, args)


if __name__ == "__main__":
    main()

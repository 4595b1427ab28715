"""Makes a large 40x Aperio slide out of a small one's blocks, copied without being decoded.

Reading it therefore takes the work that a scanner's own JPEG or JPEG 2000 takes. It is a patchwork
of tissue with hardly any glass, and each level is another patchwork. Use it to time readers, or to
set their pixels side by side within one level.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import tifffile

DOWNSAMPLES = (1, 4, 16)
#: Glass compresses well, so blocks under this percentile of size are taken to hold little tissue.
TISSUE_PERCENTILE = 65


def blocks_with_tissue(page: tifffile.TiffPage) -> list[bytes]:
    least, file = np.percentile(page.databytecounts, TISSUE_PERCENTILE), page.parent.filehandle
    blocks = []
    for offset, length in zip(page.dataoffsets, page.databytecounts, strict=True):
        if length >= least:
            file.seek(offset)
            blocks.append(file.read(length))
    return blocks


def write_slide(page: tifffile.TiffPage, out: Path, side: int) -> None:
    blocks = blocks_with_tissue(page)
    # Left to itself, tifffile would label JPEG blocks as YCbCr, and Aperio's are RGB.
    is_jpeg = page.compression == tifffile.COMPRESSION.JPEG
    with tifffile.TiffWriter(out, bigtiff=True) as writer:
        for level_side in (side // downsample for downsample in DOWNSAMPLES):
            needed = math.prod(math.ceil(level_side / edge) for edge in page.tile)
            writer.write(
                (blocks[number % len(blocks)] for number in range(needed)),
                shape=(level_side, level_side, 3),
                dtype=np.uint8,
                tile=page.tile,
                photometric="rgb",
                compression=page.compression,
                compressionargs={"outcolorspace": "rgb"} if is_jpeg else None,
                jpegtables=page.jpegtables,
                description=aperio_description(level_side),
                metadata=None,
            )


def aperio_description(side: int) -> str:
    """OpenSlide knows the format by the first word, and takes the scale from the fields."""
    return "|".join([f"Aperio Image Library v12\n{side}x{side}", "AppMag = 40", "MPP = 0.25"])


def open_source(parser: argparse.ArgumentParser, args: argparse.Namespace) -> tifffile.TiffFile:
    if args.out.resolve() == args.source.resolve():
        parser.error("that would replace the source")
    try:
        return tifffile.TiffFile(args.source)
    except (OSError, tifffile.TiffFileError) as error:
        parser.error(f"{args.source}: {error}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("source", type=Path, help="an Aperio slide, in RGB JPEG or JPEG 2000")
    parser.add_argument("out", type=Path, help="the .svs file to write")
    parser.add_argument("--size", type=int, default=57344, help="pixels a side, at level 0")
    args = parser.parse_args(argv)
    with open_source(parser, args) as source:
        page = source.pages.first
        if not page.is_tiled or page.photometric != tifffile.PHOTOMETRIC.RGB:
            parser.error(f"{args.source} is not stored in RGB blocks, as Aperio slides are")
        write_slide(page, args.out, args.size)


if __name__ == "__main__":
    main()

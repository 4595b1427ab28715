"""Philips' TIFF. Its pages are padded, and OpenSlide cuts each level to the size that XML gives."""

import tifffile

from wsiprof.engine.slides.blocks import BlockIndex, UnsupportedLayoutError, check_not_resampled
from wsiprof.engine.slides.header import Level
from wsiprof.engine.slides.tiff.index import index_of
from wsiprof.engine.slides.tiff.layout import Layout
from wsiprof.engine.slides.tiff.pages import pages_of

VENDOR = "philips"


def read_block_index(file: tifffile.TiffFile, level: Level) -> BlockIndex:
    """A level is known by its place among the tiled pages, as their sizes are not its own."""
    check_not_resampled(level)
    pages = [page for page in pages_of(file) if page.is_tiled][level.index :]
    if not pages or (layout := Layout(pages[:1])).block != level.block:
        raise UnsupportedLayoutError("no tiled TIFF page matches the level")
    index = index_of(layout)
    if index.format.segments or index.format.channels != 3:
        raise UnsupportedLayoutError("its blocks are not colour JPEG")
    if index.format.ycbcr != (layout.page.photometric == tifffile.PHOTOMETRIC.YCBCR):
        raise UnsupportedLayoutError("its JPEG streams contradict its colour tag")
    # Blocks that are all padding are never decoded.
    width, height = layout.block
    shown = slice(-(-level.height // height)), slice(-(-level.width // width))
    return BlockIndex(index.format, index.offsets[shown], index.counts[shown])

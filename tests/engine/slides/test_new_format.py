"""A format that is neither TIFF nor OpenSlide's needs only two functions and a row."""

from pathlib import Path

import numpy as np

import wsiprof
from wsiprof.engine.slides.blocks import BlockFormat, BlockIndex
from wsiprof.engine.slides.formats import FORMATS
from wsiprof.engine.slides.header import Level, SlideHeader
from wsiprof.engine.slides.storage import SteadyFile

from support import stained
from tiff_kinds import jpeg_of

SIDE, BLOCK, SLOT = 256, 128, 1 << 15


class Slots:
    """Four JPEG blocks, each at the start of a slot of one size."""

    def describe(self, path, file_bytes):
        if not path.endswith(".slots"):
            return None
        level = Level(0, SIDE, SIDE, 1.0, (BLOCK, BLOCK), needs_blocks=True)
        return SlideHeader(path, "slots", (level,), 0.5, False, file_bytes)

    def block_index(self, header, level):
        offsets = np.arange(4) * SLOT
        with SteadyFile(header.path) as file:
            counts = np.array([len(file.read_at(at, SLOT).rstrip(b"\0")) for at in offsets])
        stored = BlockFormat("jpeg", ycbcr=True, jpeg_tables=None)
        return BlockIndex(stored, offsets.reshape(2, 2), counts.reshape(2, 2))


def test_its_slides_are_tiled_and_read_by_the_workers(monkeypatch, prepare):
    monkeypatch.setattr("wsiprof.engine.slides.open.FORMATS", {"slots": Slots(), **FORMATS})
    pixels = stained(SIDE, SIDE)
    blocks = (pixels[y:, x:][:BLOCK, :BLOCK].copy() for y in (0, BLOCK) for x in (0, BLOCK))
    Path("a.slots").write_bytes(b"".join(jpeg_of(block).ljust(SLOT, b"\0") for block in blocks))
    assert prepare("a.slots", size=64).facts.tiles == 16
    ((_, tiles),) = wsiprof.read_tiles("a.slots", [(100, 100)], 64, workers=1)
    assert np.abs(tiles[0].numpy().astype(int) - pixels[100:164, 100:164]).mean() < 8

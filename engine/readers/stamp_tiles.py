"""For `--like stamp`: the tiles that the preprocessor cannot resize as STAMP does.

STAMP resizes while unscanned pixels are still transparent, and resizes small tiles together with
their neighbours. A batch holds neither, so the reader resizes such a tile itself. The result goes
in the corner of the tile's place, and a mark in the last row tells the preprocessor to take it.
"""

import hashlib
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openslide

from wsiprof.engine.slides.header import Ints, Pixels
from wsiprof.engine.slides.openslide_handle import filled

#: Eight pixels of noise, which no picture has by chance.
RESIZED_MARK = np.frombuffer(hashlib.shake_128(b"resized").digest(24), np.uint8).reshape(-1, 3)
_LARGEST_SUPERTILE = 1024


def supertile_edge(extent: int) -> int:
    """STAMP reads and resizes as many whole tiles at once as fit in 1024 px."""
    return max(1, _LARGEST_SUPERTILE // extent) * extent


@dataclass(frozen=True)
class StampTiles:
    """Tiles of `extent` px at level 0, which STAMP resizes to `size`.

    `listed` has the origins of those with unscanned pixels, packed, since every job carries it.
    The blocks reader needs them, as each of its workers sees only a part of a tile.
    """

    extent: int
    size: int
    listed: bytes = b""

    @staticmethod
    def pack(origins: Ints) -> bytes:
        return zlib.compress(origins.astype(np.int64).tobytes())

    def origins(self) -> set[tuple[int, ...]]:
        origins = np.frombuffer(zlib.decompress(self.listed), np.int64).reshape(-1, 2)
        return set(map(tuple, origins.tolist()))

    def has_neighbours(self, origins: Ints) -> bool:
        """Whether any of these tiles shares a supertile of STAMP's."""
        is_on_grid = (origins % self.extent == 0).all(axis=-1).any()
        return bool(is_on_grid and supertile_edge(self.extent) > self.extent)

    def read(self, slide: openslide.OpenSlide, origin: Sequence[int], fill: int) -> Pixels:
        """Of `size` px, or of `extent` px if the preprocessor can do the rest."""
        (x, y), left, top, side = origin, 0, 0, self.extent
        if self.has_neighbours(np.array(origin)):
            # As far as the filter reaches. It stays square, as Pillow rounds by the shape.
            edge, reach = supertile_edge(side), math.ceil(2 * max(1, side / self.size))
            side = min(edge, side + 2 * reach)
            left, top = (max(min(reach, at % edge), at % edge + side - edge) for at in origin)
        region = slide.read_region((x - left, y - top), 0, (side, side))
        is_opaque = region.getchannel("A").getextrema()[0] == 255
        if side != self.extent or side < self.size or not is_opaque:
            box = left, top, left + self.extent, top + self.extent
            region = region.resize((self.size, self.size), box=box)
        return np.asarray(filled(region, fill))


def place_tile(tile: Pixels, out: Pixels) -> None:
    if len(out) > len(tile):
        out[:] = 0
        out[-1, : len(RESIZED_MARK)] = RESIZED_MARK[: len(out)]
    out[: len(tile), : len(tile)] = tile

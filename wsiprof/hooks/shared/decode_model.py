"""Estimates what a slide library decodes, which none of them counts, by imitating its cache."""

from __future__ import annotations

from collections import OrderedDict

OPENSLIDE_DEFAULT_CACHE = 32 << 20
#: The cache that advice suggests, for which reads are also played.
LARGE_CACHE = 1 << 30
#: Reads are placed on a grid of this many cells a side, for the map.
MAP_CELLS = 96


class BlockCache:
    """As OpenSlide's: it drops the least recently used block, at four bytes a pixel, and never
    takes a block larger than itself."""

    def __init__(self, size: tuple[int, int], block: tuple[int, int], cache_bytes: int) -> None:
        self._size = size
        self._width, self._height = block
        self._capacity = cache_bytes // (self._width * self._height * 4)
        self._cached: OrderedDict[tuple[int, int], None] = OrderedDict()

    def pixels_decoded(self, x: int, y: int, width: int, height: int) -> int:
        misses = 0
        # OpenSlide paints a region from its last block back to its first.
        for row in reversed(_touched(y, height, self._height, self._size[1])):
            for column in reversed(_touched(x, width, self._width, self._size[0])):
                misses += (column, row) not in self._cached
                self._cached[column, row] = None
                self._cached.move_to_end((column, row))
                if len(self._cached) > self._capacity:
                    self._cached.popitem(last=False)
        return misses * self._width * self._height


def _touched(start: int, length: int, block: int, extent: int) -> range:
    return range(max(0, start) // block, (min(start + length, extent) - 1) // block + 1)

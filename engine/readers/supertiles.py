"""How OpenSlide reads a level that the blocks reader cannot serve, unless the user says otherwise.

One worker takes all the tiles of a supertile, so its cache spares it decoding their blocks again.
It still reads them one at a time. One large region would be about a tenth faster, but OpenSlide
blends pixels by where a region begins, so its tiles could differ.
"""

import math
from dataclasses import replace

from wsiprof.engine.readers.job import Source
from wsiprof.hooks.shared.decode_model import OPENSLIDE_DEFAULT_CACHE
from wsiprof.units import MIB

_SIDE = 8
# Four blocks of 4096 px, which is all that one tile can touch.
_LARGEST_CACHE = 256 * MIB


def with_supertiles(source: Source) -> Source:
    source = replace(source, supertile=_SIDE, singly=True)
    if (block := source.level.openslide_block) is None:
        return source
    across, down = supertile_shape(source)
    # Blocks must last until the next row of tiles, or with only one row until the next tile.
    span = source.size * (across if down > 1 else 1), source.size
    blocks = math.prod(-(-length // side) + 1 for length, side in zip(span, block, strict=True))
    needed = min(_LARGEST_CACHE, 4 * blocks * math.prod(block))
    return replace(source, cache_bytes=needed) if needed > OPENSLIDE_DEFAULT_CACHE else source


def supertile_shape(source: Source) -> tuple[int, int]:
    """Tiles across and down. Tiles that are read singly take the shape of the blocks."""
    side, block = source.supertile, source.level.openslide_block
    if not source.singly or block is None:
        return side, side
    down = min(side, max(1, round(side * math.sqrt(block[1] / block[0]))))
    return side**2 // down, down

"""Read amplification in the user's terms, for verdicts and for `doctor`."""

from wsiprof.events.facts import Slide
from wsiprof.units import number, size


def block_bytes(block: tuple[int, int]) -> int:
    """What a decoded block takes in OpenSlide's cache."""
    return block[0] * block[1] * 4


def explain_amplification(slide: Slide, factor: float) -> str:
    assert slide.block is not None
    width, height = slide.block
    block = f"{width} px block" if width == height else f"{width}x{height} px block"
    tile, times = f"{slide.read_size} px tile", f"{number(factor)}x"
    cache, needed = slide.openslide_cache_bytes, block_bytes(slide.block)
    if slide.reader == "blocks":
        return f"The tiles use little of each {block}, so {times} their pixels are decoded."
    if cache is not None and needed <= cache:
        return (
            f"Each {tile} decodes about {times} its pixels, because a reader uses little of each"
            f" {block} while that is in OpenSlide's {size(cache)} cache."
        )
    whole = f"Each {tile} decodes a whole {block}"
    if slide.supertile > 1:
        whole = f"Each group of {slide.supertile}x{slide.supertile} tiles decodes a whole {block}"
    if cache is None:
        return f"{whole} (about {times}), because the reader keeps none between reads."
    return (
        f"{whole} (about {times}), because a block needs {size(needed)} and OpenSlide's cache"
        f" holds {size(cache)}."
    )

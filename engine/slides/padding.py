"""A level's true downsample, where its size counts padding at the right and the bottom.

OpenSlide divides level 0's size by the level's. Some writers pad each level to whole blocks, and
that ratio is then too small, by more on each smaller level.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from wsiprof.engine.slides.header import Level

# A level's sides may each be rounded by a pixel, and a little more over several halvings.
_ROUNDING = 2
# Spacings are often written with three digits.
_STATED_PRECISION = 0.01
# Padding is of the blocks that the writer had, which a later tool may have cut smaller.
_LEAST_UNIT, _USUAL_UNIT = 16, 512
_MOST_UNEQUAL = 0.02
_STEPS = (2, 4, 8, 16)


def settle(levels: Sequence[Level], stated: Sequence[float | None]) -> Iterator[Level | None]:
    """Each level as it truly is, or None where that cannot be told.

    `levels` have the downsamples that their sizes give, and `stated` those that the file claims.
    A level that is not padded comes back unchanged, so that its tiles do not move.
    """
    base = previous = levels[0]
    yield base
    # One level may fill its blocks by chance, or as a thumbnail of a set size.
    is_habit = sum(map(fills_blocks, levels)) > 1
    for level, claim in zip(levels[1:], stated[1:], strict=True):
        claimed = _from_claim(base, level, claim)
        inferred = _from_blocks(base, previous, level, is_habit)
        if _echoes_size(base, level, claim):
            downsample = inferred or claimed
        else:
            downsample = claimed or inferred
        if downsample is None:
            yield None
            continue
        previous = level if downsample == level.downsample else _unpadded(base, level, downsample)
        yield previous


def has_same_shape(base: Level, level: Level) -> bool:
    slack = _ROUNDING * (base.width + base.height)
    return abs(level.width * base.height - level.height * base.width) <= slack


def sizes_leave_doubt(levels: Sequence[Level]) -> bool:
    """Whether any level may be padded."""
    base = levels[0]
    return any(
        level.padded_size
        or fills_blocks(level)
        or not has_same_shape(base, level)
        or (_unit(level) >= _LEAST_UNIT and not _is_rounded(base, level, round(level.downsample)))
        for level in levels[1:]
    )


def fills_blocks(level: Level) -> bool:
    if level.block is None:
        return False
    return not any(side % step for side, step in zip(level.stored_size, level.block, strict=True))


def _from_claim(base: Level, level: Level, claim: float | None) -> float | None:
    """Many writers copy level 0's resolution to every level, which claims 1."""
    if claim is None or not 1 + _STATED_PRECISION < claim < math.inf:
        return None
    power = 2.0 ** round(math.log2(claim))
    whole = next((each for each in (power, round(claim)) if _is_near(each, claim)), claim)
    if _is_rounded(base, level, whole):
        return level.downsample
    if _is_rounded(base, level, claim) and not fills_blocks(level):
        return level.downsample
    if whole % 1 and _is_near(level.downsample, claim) and has_same_shape(base, level):
        return level.downsample
    return float(whole) if _is_padded(base, level, whole) else None


def _echoes_size(base: Level, level: Level, claim: float | None) -> bool:
    """Whether its writer may have worked the claim out from the sizes, padding and all."""
    if claim is None or not 1 < claim < math.inf or _is_near(2 ** round(math.log2(claim)), claim):
        return False
    ratios = base.width / level.width, base.height / level.height, level.downsample
    return any(math.isclose(ratio, claim, rel_tol=_STATED_PRECISION / 4) for ratio in ratios)


def _is_near(one: float, other: float) -> bool:
    return abs(one / other - 1) <= _STATED_PRECISION


def _from_blocks(base: Level, previous: Level, level: Level, is_habit: bool) -> float | None:
    """For a level that states nothing of use. Only one power of two fits one of several blocks."""
    same_shape = has_same_shape(base, level)
    if not fills_blocks(level):
        across, down = base.width / level.width, base.height / level.height
        return level.downsample if same_shape or abs(across / down - 1) <= _MOST_UNEQUAL else None
    step = round(level.downsample / previous.downsample)
    is_regular = step > 1 and _is_rounded(base, level, step * round(previous.downsample))
    if same_shape and not previous.padded_size and (is_regular or not is_habit):
        return level.downsample
    if level.stored_size == level.block:
        return None
    candidates = (float(step * round(previous.downsample)) for step in _STEPS)
    found = next((each for each in candidates if _is_padded(base, level, each)), None)
    if found is None:
        return level.downsample if same_shape else None
    return level.downsample if _is_rounded(base, level, found) else found


def _excess(base: Level, level: Level, downsample: float) -> tuple[float, float]:
    return level.width - base.width / downsample, level.height - base.height / downsample


def _is_rounded(base: Level, level: Level, downsample: float) -> bool:
    return max(map(abs, _excess(base, level, downsample))) <= _ROUNDING


def _is_padded(base: Level, level: Level, downsample: float) -> bool:
    """Level 0's own padding makes a level that has none seem a little too small."""
    own = max(base.block) if base.block and fills_blocks(base) else 0
    least, most = -own / downsample - _ROUNDING, max(_unit(level), _ROUNDING)
    return all(least <= excess < most for excess in _excess(base, level, downsample))


def _unit(level: Level) -> int:
    """The most that its sides can have been rounded up to a multiple of."""
    common = math.gcd(*level.stored_size)
    block = max(level.block) if level.block and fills_blocks(level) else 1
    return max(block, min(common & -common, _USUAL_UNIT))


def _unpadded(base: Level, level: Level, downsample: float) -> Level:
    return replace(
        level,
        width=min(level.width, math.ceil(base.width / downsample)),
        height=min(level.height, math.ceil(base.height / downsample)),
        downsample=downsample,
        padded_size=(level.width, level.height),
        openslide_downsample=level.downsample,
    )

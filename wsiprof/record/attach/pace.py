"""How hard a job is looked at: closely until the first verdict, and then as its cores can bear.

A start of py-spy costs about 30 ms of a core, a sample 1 ms, and a look at /proc 2 ms.
"""

from typing import NamedTuple

from wsiprof.units import SECOND

_MANY_CORES = 8


class Pace(NamedTuple):
    """Of one span of samples."""

    seconds: int
    rate: int


_FIRST = (Pace(2, 25), Pace(4, 25))
_FIRST_NS = 8 * SECOND


def pace_of_span(number: int, cores: int) -> Pace:
    if number < len(_FIRST):
        return _FIRST[number]
    return Pace(5, 20) if cores >= _MANY_CORES else Pace(8, max(4, 2 * cores))


def extra_pause(now: int, cores: int) -> float:
    """Seconds that are added to each of the recorder's ticks."""
    return 0.2 if now > _FIRST_NS and cores < _MANY_CORES else 0

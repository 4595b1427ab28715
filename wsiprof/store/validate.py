"""Values of the right type that no recorder writes, and that the analysis could not work with."""

import msgspec

from wsiprof import events as ev
from wsiprof.events.facts import Run
from wsiprof.store.format import Head
from wsiprof.units import SECOND

_LONGEST_NS = 10 * 365 * 24 * 3600 * SECOND
_MAX_LANES = 1 << 16
# MessagePack has no integer of over 64 bits, so encoding is the quickest search for one.
check_numbers = msgspec.msgpack.Encoder().encode


class _Settings(msgspec.Struct):
    """Those that the analysis computes with."""

    duration: float | None = None
    max_tiles: int | None = None
    supertile: int = 1
    command: list[str] = []


class _Stalled(msgspec.Struct):
    some_us: int | None
    full_us: int | None


def check_head(head: Head) -> None:
    """Raises `ValueError` or `OverflowError`. A damaged summary is only a cache, and is dropped."""
    check_run(head.run)
    try:
        if head.summary is not None:
            check_numbers((head.summary, head.stages))
            msgspec.convert(head.summary.get("pressure"), dict[str, dict[str, _Stalled]])
    except (msgspec.ValidationError, OverflowError):
        head.rules = None


def check_run(run: Run) -> None:
    check_numbers(run)
    msgspec.convert(run.settings, _Settings)
    if run.machine.usable_cores < 1:
        raise ValueError("its machine has no cores")


def check_event(event: ev.Event) -> None:
    """Raises `ValueError` or `OverflowError`."""
    check_numbers(event)
    if not (-_LONGEST_NS < event.t < _LONGEST_NS and 0 <= event.lane < _MAX_LANES):
        raise ValueError("no such time or lane")
    if isinstance(event, ev.TilesFailed) and not event.coords:
        raise ValueError("no tiles")

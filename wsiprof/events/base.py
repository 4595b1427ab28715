"""What every event has, and the clock that stamps it."""

import re
import time
from collections.abc import Callable

import msgspec


class RunClock:
    """The monotonic clock is one for all processes, so each needs only the run's origin."""

    def __init__(self, origin: int | None = None) -> None:
        self.origin = time.monotonic_ns() if origin is None else origin

    def now(self) -> int:
        return time.monotonic_ns() - self.origin


def kind_name(class_name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", class_name).lower()


class Event(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    omit_defaults=True,
    tag_field="kind",
    tag=kind_name,
    gc=False,
):
    t: int
    lane: int = 0
    #: A watched command may run several loops, such as one to find tissue and one to embed it.
    loop: int = 0


Emit = Callable[[Event], None]

"""What the planner is asked, and what it answers."""

from dataclasses import dataclass

from wsiprof.engine.planning.prepare import PreparedSlide, SlideRequest
from wsiprof.inputs.slide_names import SlideEntry

#: A slide to prepare, or None to find one of another task's share that nobody is doing.
Request = SlideRequest | None


@dataclass(frozen=True)
class Found:
    slide: SlideEntry | None


@dataclass(frozen=True)
class Passed:
    """The slide is finished already, or is left to another task."""

    to_peer: bool


@dataclass(frozen=True)
class Failed:
    """If the planner `crashed`, the slide itself may be sound."""

    message: str
    crashed: bool = False


@dataclass(frozen=True)
class Remark:
    """The answer is yet to come."""

    message: str


@dataclass(frozen=True)
class Progress:
    """Of the overview. The answer is yet to come."""

    fraction: float


Reply = PreparedSlide | Found | Passed | Failed | Remark | Progress

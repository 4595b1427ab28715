"""What becomes of each slide."""

from wsiprof.events.base import Event
from wsiprof.events.facts import Slide, SlideMap
from wsiprof.settings import Precision


class DecodeChecked(Event, frozen=True, kw_only=True):
    """How far the GPU's decoding of some detailed blocks is from the CPU's, in levels of 255."""

    slide: int
    max_error: int
    mean_error: float


class SlideOpened(Event, frozen=True, kw_only=True):
    """A slide was tiled. `slide`, here and in other events, indexes the run's `slide_paths`.

    In a watched run it was first read, and has no map.
    """

    slide: int
    facts: Slide
    map: SlideMap | None = None


class TilesRead(Event, frozen=True, kw_only=True):
    """Parts of a watched slide that were read for the first time, on a 96 x 96 grid, row by row.

    `costs_us` has the time that a read took in each.
    """

    slide: int
    cells: list[int]
    costs_us: list[int] | None = None


class TilesShared(Event, frozen=True, kw_only=True):
    """A batch names one slide, but a script's batch may hold tiles of others.

    Each of `shares` is the slide that was named, another slide, and how many tiles were its.
    """

    shares: list[tuple[int, int, int]]


class SlideTaken(Event, frozen=True, kw_only=True):
    """A slide of another task's share was taken, and is added to the run's `slide_paths`."""

    slide: int
    path: str
    id: str


class OverviewProgress(Event, frozen=True, kw_only=True):
    """How much of a slide's overview is built, where that takes over a second."""

    slide: int
    fraction: float


class SlideFailed(Event, frozen=True, kw_only=True):
    """It could not be opened, or its embeddings were unfit to save."""

    slide: int
    message: str


class SlideSkipped(Event, frozen=True, kw_only=True):
    """With --resume, a slide turned out on opening to be finished already.

    Or it is left `to_peer`, another task of the launch, and is then no part of this run.
    """

    slide: int
    to_peer: bool = False


class TilesFailed(Event, frozen=True, kw_only=True):
    """Tiles that could not be read, as level-0 origins. They get no embedding."""

    slide: int
    coords: list[tuple[int, int]]
    message: str


class EmbeddingsSaved(Event, frozen=True, kw_only=True):
    slide: int
    path: str
    tiles: int
    #: Its number among the run's models.
    model: int = 0


class FeaturesChecked(Event, frozen=True, kw_only=True):
    """Some tiles' features were set beside those in another tool's `folder`, or else with the
    model's own in the precision `reference`.
    """

    model: str
    precision: str
    folder: str | None
    tiles: int
    median_cosine: float
    least_cosine: float
    reference: Precision | None = None

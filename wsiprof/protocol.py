"""What an engine is asked to do, and what that of `bench` and `tune` answers besides events."""

from dataclasses import replace
from typing import Literal

import msgspec

from wsiprof.events.facts import Resume, Share
from wsiprof.inputs.slide_claims import Claims
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.settings import Settings

RungName = Literal["model-only", "cached", "wsi", "read-only"]


class ToolFile(msgspec.Struct, frozen=True):
    """Features that another tool saved for a slide, with the model of this number."""

    model: int
    slide: SlideEntry
    path: str


class RunRequest(msgspec.Struct, frozen=True, kw_only=True):
    """One lane's part in a recording. All the lanes count off `slides` in the file `queue_fd`.

    `others` are the unfinished slides of other ranks' shares. With `claims`, they come afterwards.
    """

    settings: Settings
    slides: list[SlideEntry]
    lane: int = 0
    lanes: int = 1
    queue_fd: int | None = None
    share: Share | None = None
    resume: Resume | None = None
    others: list[SlideEntry] = []
    claims: Claims | None = None
    to_check: list[ToolFile] = []

    @property
    def sharing(self) -> int:
        """How many engines use the same cores."""
        return self.lanes * (self.share.sharing if self.share else 1)


class TrialRequest(msgspec.Struct, frozen=True, kw_only=True):
    """Each is sent twice: to get ready, and then with `go`.

    A pass with `seconds` repeats the slide for that long. One without goes once over some tiles,
    and its embeddings are checked against the first such pass, or else are what `features` says.
    `fresh` asks for new workers.
    """

    settings: Settings
    path: str
    rung: RungName | Literal["decode"] = "wsi"
    seconds: float | None = None
    fresh: bool = False
    features: Literal["check", "save", "return"] = "check"
    go: bool = False


class TrialResult(msgspec.Struct, frozen=True, kw_only=True):
    """After an `error` the engine ends. `rejected` means that the input was at fault.

    `decoded` has a device, threads, blocks to a call and blocks a second for each way of decoding.
    """

    error: str | None = None
    rejected: bool = False
    load_seconds: float | None = None
    peak_gpu_bytes: int | None = None
    agree: bool | None = None
    max_error: float | None = None
    tolerance: float | None = None
    sha256: str | None = None
    features: bytes | None = None
    decoded: list[tuple[Literal["cpu", "gpu"], int, int, float]] = []


def settings_for(slide: SlideEntry, settings: Settings) -> Settings:
    """With what the slide's row in a list says."""
    mask = None if settings.coords else slide.mask or settings.mask
    return replace(settings, slide_mpp=slide.slide_mpp or settings.slide_mpp, mask=mask)

"""What `bench` and `tune` ask of their engine, and what it answers besides its events."""

from typing import Literal

import msgspec

from wsiprof.config import Settings

RungName = Literal["model-only", "cached", "wsi", "read-only"]


class Order(msgspec.Struct, frozen=True, kw_only=True):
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


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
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

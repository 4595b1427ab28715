"""How far a model's features are from more precise ones, and choosing a precision."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from wsiprof.engine.slides.header import Features, Pixels
from wsiprof.errors import InputError, first_line
from wsiprof.events import Emit, FeaturesChecked, Notice, RunClock
from wsiprof.settings import Precision, Settings

if TYPE_CHECKING:
    from wsiprof.engine.execution.network import Network

SAMPLED_TILES = 8
_NEAR_ENOUGH = 0.999
#: The default on a GPU, and what may take its place, from the fastest.
LADDER = ("fp16", "autocast-fp16", "fp32")


def cosines(ours: Features, theirs: Features) -> NDArray[np.float64]:
    """Of each row. It is 0 where either has NaN or infinity, and 1 for two rows of zeros."""
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    with np.errstate(all="ignore"):
        found = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    is_same = (a == b).all(axis=1) & np.isfinite(a).all(axis=1)
    return np.where(is_same, 1.0, np.nan_to_num(found, nan=0).clip(-1, 1))


class PrecisionChoice:
    """It `is_open` if neither the user nor a tool of --like chose the precision."""

    def __init__(self, settings: Settings, network: "Network", clock: RunClock, emit: Emit) -> None:
        self.settings, self.network, self._clock, self._emit = settings, network, clock, emit
        self.is_reduced = network.precision != "fp32"
        self.is_open = self.is_reduced and not (settings.precision or settings.like)
        #: What it is compared with.
        self.reference: Precision = "fp16" if network.precision == "fp8" else "fp32"
        self._measured: NDArray[np.float64] | None = None
        self._reason: str | None = None

    def choose(self, sample: Pixels | None, recorded: set[str]) -> float | None:
        """Casts the network, and returns the least cosine. A folder's `recorded` one prevails."""
        network, self._measured = self.network, None
        candidates = (
            LADDER[LADDER.index(network.precision) :] if self.is_open else (network.precision,)
        )
        if self.is_open and (held := [each for each in LADDER if each in recorded]):
            candidates, self._reason = (held[0],), "its folder's other files are"
        if sample is None or not len(sample) or candidates == ("fp32",):
            network.cast(candidates[0])
            return None
        try:
            network.cast(self.reference)
            exact = network.embed(sample)
        except (InputError, RuntimeError) as error:  # Such as too little memory for fp32.
            network.cast(candidates[0])
            problem = first_line(error.__context__ or error)
            message = f"{self.settings.model} cannot be checked, as it fails in {self.reference}"
            message += f": {problem}"
            self._emit(Notice(t=self._clock.now(), message=message))
            return None
        # A tile that gives NaN even so tells nothing of the precision.
        usable = np.isfinite(exact).all(axis=1)
        for precision in candidates:
            network.cast(precision)
            if precision == "fp32" or not usable.any():
                self._measured = None
                return None
            self._measured = cosines(network.embed(sample), exact)[usable]
            if (least := float(self._measured.min())) >= _NEAR_ENOUGH:
                break
            if precision == LADDER[0] and len(candidates) > 1:
                self._reason = f"{precision} gave a cosine of {least:.4f} with fp32"
        return least

    def report(self) -> None:
        name, precision, now = self.settings.model, self.network.precision, self._clock.now()
        if self._reason and precision != LADDER[0]:
            self._emit(Notice(t=now, message=f"{name} is run in {precision}, as {self._reason}"))
        if self._measured is None:
            return
        self._emit(self.checked(self._measured, None))
        least = self._measured.min()
        if precision == "fp8":
            message = f"{name} in fp8 has a least cosine of {least:.4f} with fp16 on these tiles"
            self._emit(Notice(t=now, message=message))
        elif least < _NEAR_ENOUGH:
            message = (
                f"{name} in {precision} has a cosine of only {least:.4f} with fp32; --precision"
                " autocast-fp16 or fp32 would be nearer, in a folder of its own"
            )
            self._emit(Notice(t=now, message=message))

    def checked(self, found: NDArray[np.float64], folder: str | None) -> FeaturesChecked:
        return FeaturesChecked(
            t=self._clock.now(),
            model=self.settings.model,
            precision=self.network.precision,
            folder=folder,
            reference=None if folder else self.reference,
            tiles=len(found),
            median_cosine=float(np.median(found)),
            least_cosine=float(found.min()),
        )

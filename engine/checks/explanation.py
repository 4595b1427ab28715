"""Finding which step of a tool's recipe makes its features differ from this run's."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from wsiprof.engine.checks.precision import cosines
from wsiprof.engine.checks.tool_samples import ToolSample
from wsiprof.engine.slides.header import BLACK, WHITE, Features
from wsiprof.engine.slides.scale import TOLERANCE
from wsiprof.presets import PRESETS, Normalisation, default_tile_size
from wsiprof.settings import Settings
from wsiprof.tools import USUAL_PATCH_SIZE

if TYPE_CHECKING:
    from wsiprof.engine.execution.network import Network

_TILES = 4
# A change counts if it removes this much of the disagreement.
_WORTH = 0.2
# How many times the error of our own bf16 another program's may be.
_BF16_SPREAD = 4
_CROPS = (1.0, 0.875, 0.9)
_OTHER_NORMALISATIONS = (
    Normalisation((0, 0, 0), (1, 1, 1)),
    Normalisation(
        (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    ),  # CLIP
)


class _Change(NamedTuple):
    """`values` replace those of the transform, or the fill."""

    step: str
    values: dict[str, Any]
    words: str


class _Trials:
    """The tiles that agree least, and one that agrees best, embedded in other ways."""

    def __init__(self, network: "Network", sample: ToolSample, found: NDArray[np.float64]) -> None:
        order = found.argsort()
        rows = np.unique([*order[: _TILES - 1], order[-1]])
        self._network, self._theirs, self._fill = (
            network,
            sample.features[rows],
            sample.access.source.fill,
        )
        self._pixels = {self._fill: sample.pixels[rows]}
        self._pixels[WHITE - self._fill] = sample.access.read(
            sample.coords[rows], WHITE - self._fill
        )[0]

    def embed(self, changes: list[_Change]) -> Features:
        values = {name: value for change in changes for name, value in change.values.items()}
        pixels = self._pixels[values.pop("fill", self._fill)]
        return self._network.embed(
            pixels, msgspec.structs.replace(self._network.encoder.transform, **values)
        )

    def gaps(self, changes: list[_Change]) -> NDArray[np.float64]:
        return 1 - cosines(self.embed(changes), self._theirs)


def explain(
    network: "Network",
    settings: Settings,
    sample: ToolSample,
    found: NDArray[np.float64],
    needed: float,
) -> str:
    """It leaves the network in another precision, since the run is about to end."""
    trials, own_precision, allowed = _Trials(network, sample, found), network.precision, 1 - needed
    network.cast("fp32")
    gaps = trials.gaps(chosen := list[_Change]())
    if gaps.max() <= allowed:
        return f"It is explained by the precision ({own_precision}); they agree in --precision fp32"
    changes = list(_changes(network, sample))
    while gaps.max() > allowed and changes:
        tried = [trials.gaps([*chosen, change]) for change in changes]
        best = int(np.argmin([each.mean() for each in tried]))
        if tried[best].mean() > (1 - _WORTH) * gaps.mean():
            break
        gaps = tried[best]
        chosen.append(changes[best])
        changes = [change for change in changes if change.step != chosen[-1].step]
    reasons = {change.step: change.words for change in chosen}
    if gaps.max() > allowed:
        exact = trials.embed(chosen)
        network.cast("autocast-bf16")
        if gaps.max() > _BF16_SPREAD * (1 - cosines(trials.embed(chosen), exact)).max():
            return _unexplained(sample, settings)
        reasons["precision"] = "what is left is as much as rounding to 16 bits gives"
    told = "; ".join(f"the {step} ({words})" for step, words in reasons.items())
    hint = "" if settings.like else "; if CLAM, TRIDENT or STAMP made them, add --like"
    return f"It is explained by {told}, with which the least is {1 - gaps.max():.5f}{hint}"


def _changes(network: "Network", sample: ToolSample) -> Iterator[_Change]:
    own, fill = network.encoder.transform, WHITE - sample.access.source.fill
    yield _Change(
        "fill",
        {"fill": fill},
        f"unscanned pixels are {'black' if fill == BLACK else 'white'} in theirs",
    )
    for crop in _CROPS:
        if (size := default_tile_size(own.input_size, crop)) != own.size:
            yield _Change("crop", {"size": size, "crop": crop}, f"theirs is --crop {crop:g}")
    read = sample.access.source.size
    for via in dict.fromkeys(
        [None, *(v for v in (own.via, USUAL_PATCH_SIZE, read // 2) if v and v != read)]
    ):
        for method in ("bilinear", "bicubic"):
            words = f"theirs is --interpolation {method}"
            if via:
                words += f", after a bicubic resize to {via} px"
            elif method == own.interpolation:
                words = "theirs is in one step, rounded as Pillow does it"
            if (via, method, True) != (own.via, own.interpolation, own.as_pillow):
                values = {"resize": f"antialiased {method}", "via": via, "as_pillow": True}
                yield _Change("interpolation", values, words)
    known = (*(preset.normalisation for preset in PRESETS.values()), *_OTHER_NORMALISATIONS)
    for each in dict.fromkeys(known):
        if (each.mean, each.std) != (own.mean, own.std):
            mean, std = (" ".join(f"{v:.3g}" for v in values) for values in (each.mean, each.std))
            yield _Change(
                "normalisation", vars(each), f"theirs has the mean {mean} and the std {std}"
            )


def _unexplained(sample: ToolSample, settings: Settings) -> str:
    theirs = sample.their_extent
    if theirs and abs(theirs / sample.extent - 1) > TOLERANCE / 2:
        return (
            f"Their tiles seem to be {theirs:.0f} px at level 0, and this run's are"
            f" {sample.extent:.0f}; give the tool's --coords, or its --mag and --patch-size"
        )
    return (
        "No crop, interpolation, fill, normalisation or precision explains it; check that the"
        f" weights and the slides are the same{'' if settings.like else ', and add --like'}"
    )

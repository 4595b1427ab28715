"""`--check-against`: whether this run gives the features that another tool saved."""

from collections.abc import Sequence

import numpy as np

from wsiprof.engine.checks.explanation import explain
from wsiprof.engine.checks.precision import SAMPLED_TILES, PrecisionChoice, cosines
from wsiprof.engine.checks.tool_samples import take_sample
from wsiprof.errors import InputError, RunError
from wsiprof.events import Emit
from wsiprof.per_model import tool_preset
from wsiprof.protocol import ToolFile
from wsiprof.units import plural

_LEAST_COSINE = 0.9999
# Two runs in bf16 round differently, by this much.
_LEAST_COSINE_IN_BF16 = 0.999


def check_features(choice: PrecisionChoice, files: Sequence[ToolFile], emit: Emit) -> None:
    """Raises `RunError` if they differ. The `files` are of one folder."""
    settings, network = choice.settings, choice.network
    taken = (take_sample(file, settings, network.encoder.transform.size) for file in files)
    if not (samples := [*filter(None, taken)]):
        raise InputError(
            f"cannot check against {files[0].path}, as its tiles are unreadable; give other slides"
        )
    folder, width = samples[0].path.parent, network.feature_width()
    if other := next((each for each in samples if each.features.shape[1] != width), None):
        raise RunError(
            f"{other.path} has {other.features.shape[1]:,} features a tile, and {settings.model}"
            f" gives {width:,}, so it is of another model or pooling; check --model and --like"
        )
    if choice.is_open:
        choice.choose(samples[0].pixels[:SAMPLED_TILES], set())
    by_sample = [cosines(network.embed(each.pixels), each.features) for each in samples]
    emit(checked := choice.checked(np.concatenate(by_sample), str(folder)))
    theirs = tool_preset(settings)
    needed = _LEAST_COSINE_IN_BF16 if theirs and theirs.precision == "bf16" else _LEAST_COSINE
    if checked.least_cosine >= needed:
        return
    worst = int(np.argmin([each.min() for each in by_sample]))
    reason = explain(network, settings, samples[worst], by_sample[worst], needed)
    raise RunError(
        f"{settings.model} does not give the features in {folder}: on"
        f" {plural(checked.tiles, 'tile')} the cosine's median is {checked.median_cosine:.5f} and"
        f" its least {checked.least_cosine:.5f}, where {needed:g} is needed. {reason}. Nothing was"
        " saved"
    )

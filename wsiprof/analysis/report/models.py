"""A row for each model that ran, and for each check of its features."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from wsiprof import events as ev
from wsiprof.analysis.report.summary_types import FeatureCheck, ModelSummary
from wsiprof.analysis.timeline.series import ratio, total
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.units import SECOND


def model_rows(timeline: Timeline) -> list[ModelSummary]:
    """In the order in which they first ran. Lanes are added up."""
    if not timeline.command.models:
        return _of_the_loop(timeline)
    alike: dict[tuple[int, str, int | None, int], list[ev.ModelTotals]] = defaultdict(list)
    for each in timeline.command.models.values():
        alike[each.loop, each.name, each.parameters, each.twin].append(each)
    rows, named = [], Counter[str]()
    for (loop, name, parameters, _), lanes in alike.items():
        named[name] += 1
        tiles, spent = sum(each.tiles for each in lanes), sum(each.forward_ns for each in lanes)
        label = name if named[name] == 1 else f"{name} ({named[name]})"
        rows.append(_row(label, tiles, spent / SECOND, parameters, loop))
    return rows


def _of_the_loop(timeline: Timeline) -> list[ModelSummary]:
    lanes, engine = timeline.running_lanes, timeline.run.engine
    spent = sum(total(lane.batches["forward_ns"]) or 0 for lane in lanes)
    if not (engine and engine.has_model and spent) or timeline.head.origin.sampled:
        return []
    tiles = sum(int(lane.batches["tiles"].sum()) for lane in lanes)
    parameters = engine.weights.parameters if engine.weights else None
    return [_row(engine.model, tiles, spent / SECOND, parameters, 0)]


def feature_checks(told: Iterable[ev.Event]) -> list[FeatureCheck]:
    return worst_checks(
        FeatureCheck(
            e.model, e.precision, e.folder, e.tiles, e.median_cosine, e.least_cosine, e.reference
        )
        for e in told
        if isinstance(e, ev.FeaturesChecked)
    )


def worst_checks(checks: Iterable[FeatureCheck]) -> list[FeatureCheck]:
    """Each lane and rank makes the same ones."""
    worst: dict[tuple[str, str | None], FeatureCheck] = {}
    for check in checks:
        key = check.model, check.folder
        worst[key] = min(worst.get(key, check), check, key=lambda each: each.least_cosine)
    return list(worst.values())


def add_up(rows: Iterable[ModelSummary]) -> list[ModelSummary]:
    """Those of a job's ranks."""
    sums: dict[str, ModelSummary] = {}
    for row in rows:
        old = sums.get(row.name) or _row(row.name, 0, 0, None, 0)
        tiles, seconds = old.tiles + row.tiles, old.forward_seconds + row.forward_seconds
        sums[row.name] = _row(row.name, tiles, seconds, row.parameters, row.loop)
    return list(sums.values())


def _row(name: str, tiles: int, seconds: float, parameters: int | None, loop: int) -> ModelSummary:
    return ModelSummary(name, tiles, seconds, ratio(tiles or None, seconds), parameters, loop)

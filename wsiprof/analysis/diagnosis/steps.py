"""The remedies in order, each with the rate after it and what would then hold the run back."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis import script_changes, stand_in
from wsiprof.analysis.diagnosis.case import Case
from wsiprof.analysis.diagnosis.causes import Cause
from wsiprof.analysis.diagnosis.commands import command_for
from wsiprof.analysis.diagnosis.pipeline import Pipeline, measure_pipeline
from wsiprof.analysis.diagnosis.remedies import Remedy
from wsiprof.analysis.diagnosis.rules.loop import saves_results
from wsiprof.analysis.diagnosis.rules.workers import is_amplified
from wsiprof.units import SECOND

_MOST_STEPS = 6
_CURES: dict[Cause, script_changes.Change] = {
    Cause.STORAGE: script_changes.local_storage,
    Cause.GC: script_changes.less_collecting,
    Cause.HOST_PREPROCESS: script_changes.preprocess_in_workers,
    Cause.WRITE: script_changes.lighter_write,
    Cause.POST_PROCESS: script_changes.lighter_post_process,
}


@dataclass(frozen=True)
class Step:
    """Each step assumes those before it. `predicted_seconds` is for the whole command.

    `command` is None where the step is an edit of the user's code, which `flags` then shows.
    `predicted_speedup` is over the present rate, and is given where that is not known.
    """

    cause: str
    advice: str
    flags: list[str]
    command: str | None
    predicted_tiles_per_second: float | None
    changes_results: bool
    binds_next: str | None = None
    predicted_seconds: float | None = None
    predicted_speedup: float | None = None

    @property
    def runs_engine(self) -> bool:
        """Whether it puts wsiprof's engine in the place of the user's tool."""
        return stand_in.RECORD_LIKE in self.flags


def plan_steps(case: Case, cause: Cause, cure: Remedy, others: Collection[Cause]) -> list[Step]:
    """`cure` is the remedy for the leading `cause`. The `others` that hold are mended later."""
    is_a_change = bool(cure.flags or (cure.predicted and cause is not Cause.MODEL))
    if case.origin.own_loop:
        return [_step(case, cause, cure)] if is_a_change else []
    if cause is Cause.UNKNOWN:
        return _with_engine(case, cause, [], None)
    if cure.after is None and is_a_change:
        return _with_engine(case, cause, [_step(case, cause, cure)], None)
    steps = [_step(case, cause, cure)] if cure.after else []
    now = cure.after or measure_pipeline(case)
    while now and len(steps) < _MOST_STEPS and (remedy := _next_remedy(case, now, others)):
        steps.append(_step(case, binding_cause(case, now), remedy, steps))
        now = remedy.after
    return _with_engine(case, cause, steps, now)


def _with_engine(case: Case, cause: Cause, steps: list[Step], now: Pipeline | None) -> list[Step]:
    """`now` is the loop after the `steps`, where what they do to its costs is known."""
    if not (job := stand_in.recognised_job(case)):
        return steps
    is_halved = any(script_changes.AUTOCAST in step.flags for step in steps)
    # The engine gains from a free GPU or from half precision too, by how much is then not known.
    if now is None and not (cause.value.from_outside or is_halved):
        now = measure_pipeline(case)
    remedy = stand_in.stand_in(case, job, now, is_halved)
    step = _step(case, binding_cause(case, now) if now and steps else cause, remedy)
    return [*steps, replace(step, command=stand_in.record_command(case, job, step.flags))]


def _gains(case: Case, now: Pipeline, *more: script_changes.Change) -> list[tuple[float, Remedy]]:
    remedies = (change(case, now) for change in (*more, *script_changes.SETTINGS))
    return [(each.after.rate / now.rate, each) for each in remedies if each and each.after]


def _next_remedy(case: Case, now: Pipeline, others: Collection[Cause]) -> Remedy | None:
    """Where the workers and the loop are level, neither gains until both have been changed."""
    binding = binding_cause(case, now)
    cures = [_CURES[binding]] if binding in others and binding in _CURES else []
    options, enough = _gains(case, now, *cures), 1 + limit.LOOP_COST
    worthwhile = (remedy for gain, remedy in options if gain >= enough)
    in_pairs = (
        remedy
        for gain, remedy in options
        if gain > 1 and remedy.after
        if any(later >= enough for later, _ in _gains(case, remedy.after))
    )
    return next(worthwhile, None) or next(in_pairs, None)


def binding_cause(case: Case, now: Pipeline) -> Cause:
    """The largest cost on the slower side: the workers', or the loop's."""
    is_as_read = not now.changes & {"cache", "served", "read_tiles"}
    reading = Cause.READ_AMPLIFICATION if is_as_read and is_amplified(case) else Cause.DECODE
    after = Cause.WRITE if saves_results(case) else Cause.POST_PROCESS
    in_workers = {
        reading: now.read + now.opening,
        Cause.TRANSFORM: now.transform + now.blocked,
        Cause.COLLATE: now.collate,
        Cause.GC: now.workers_gc,
        Cause.STORAGE: now.stored,
    }
    in_loop = {
        Cause.MODEL: now.model,
        Cause.HOST_PREPROCESS: now.before,
        after: now.after + now.beside + now.pooled / case.free_cores,
        Cause.GC: now.loop_gc,
    }
    costs = in_workers if now.workers_share > 0.5 else in_loop
    return max(costs, key=costs.__getitem__)


def _step(case: Case, cause: Cause, remedy: Remedy, earlier: Sequence[Step] = ()) -> Step:
    flags = [str(flag) for flag in remedy.flags]
    rate, speedup = case.foretell(remedy.predicted)
    loop_seconds = (case.window.end - case.window.start) / SECOND
    is_whole = case.lane.is_whole(case.window.start, case.window.end) and not case.settings.duration
    saved = loop_seconds * (1 - case.rate / rate) if rate and is_whole else None
    return Step(
        cause=cause.key,
        advice=remedy.advice,
        flags=flags,
        command=command_for(case, flags, [flag for step in earlier for flag in step.flags]),
        predicted_tiles_per_second=rate,
        changes_results=remedy.changes_results,
        binds_next=binding_cause(case, remedy.after).key if remedy.after else None,
        predicted_seconds=None if saved is None else case.lane.now / SECOND - saved,
        predicted_speedup=speedup,
    )

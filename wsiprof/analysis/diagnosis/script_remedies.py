"""What to do about each cause in a user's own pipeline."""

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis import script_changes as change
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.diagnosis.pipeline import UNMEASURED, measure_pipeline
from wsiprof.analysis.diagnosis.remedies import (
    UNSURE_OF_STORAGE,
    FindRemedy,
    Remedy,
    faster_model,
    larger_batch,
    regained,
    uninterrupted_rate,
)


def _useful(case: Case, *changes: change.Change) -> Remedy | None:
    """The first that is worth it, with the rest as its alternatives."""
    now, least = measure_pipeline(case), case.rate * (1 + limit.LOOP_COST)
    options = (each(case, now) for each in changes) if now else ()
    useful = [option for option in options if option and (option.predicted or 0) > least]
    return useful[0]._replace(alternatives=tuple(useful[1:])) if useful else None


def _by(last: change.Change, *first: change.Change) -> FindRemedy:
    """`last` removes the cause, and is advised unless one of `first` gains enough for less work."""

    def find(case: Case, finding: Finding) -> Remedy:
        now = measure_pipeline(case)
        remedy = _useful(case, *first) or last(case, now or UNMEASURED)
        assert remedy is not None
        return remedy if now else remedy._replace(predicted=None, after=None)

    return find


transform = _by(change.lighter_transform, change.more_workers)
collate = _by(change.lighter_collate, change.more_workers)
gc = _by(change.less_collecting)
write = _by(change.lighter_write, change.write_beside)
post_process = _by(change.lighter_post_process, change.post_process_in_pool)
_local_storage = _by(change.local_storage)
_move_preprocessing = _by(change.preprocess_in_workers)


def decode(case: Case, finding: Finding) -> Remedy:
    changes = change.keep_open, change.more_workers, change.serve_blocks, change.read_tiles
    if remedy := _useful(case, *changes):
        return remedy
    if not case.engine.has_model:
        return Remedy("Read fewer pixels, or several slides at once.")
    is_own_pool = case.engine.workers and case.engine.pin_memory is None
    if is_own_pool and (case.window.workers.busy or 1) < limit.WORKERS_BUSY:
        return Remedy("The readers are often idle. Read the next batch while the model runs.")
    if case.engine.workers >= case.free_cores:
        return Remedy("Each free core has its worker; only more cores would help.")
    return Remedy("More workers would gain little; smaller batches would start each slide sooner.")


def amplification(case: Case, finding: Finding) -> Remedy:
    advice = "Read neighbouring tiles as one region through one open slide"
    otherwise = Remedy(f"{advice}, or use {change.READ_TILES}.")
    return _useful(case, change.larger_cache, change.serve_blocks, change.read_tiles) or otherwise


def storage(case: Case, finding: Finding) -> Remedy:
    local = _local_storage(case, finding)
    if more := _useful(case, change.more_workers):
        return more._replace(alternatives=(local,))
    if case.shortage or not case.engine.has_model:
        return local
    setting = change.workers_setting(case, 2 * max(1, case.engine.workers))
    return local._replace(alternatives=(Remedy(UNSURE_OF_STORAGE, None, (setting,)),))


def preprocess(case: Case, finding: Finding) -> Remedy:
    move, now = _move_preprocessing(case, finding), measure_pipeline(case)
    if not (now and (pin := change.pin_memory(case, now)) and pin.after):
        return move
    return pin if pin.after.before <= now.before / 2 else move._replace(alternatives=(pin,))


def launch_bound(case: Case, finding: Finding) -> Remedy:
    if case.engine.batch_size is None:
        return Remedy("Give each launch more work, with larger batches.", changes_results=True)
    if larger := larger_batch(case):
        flags = (f"batch_size={larger[0]}",)
        return Remedy("Give each launch more work.", larger[1], flags, changes_results=True)
    advice = "Launch fewer kernels, as with torch.compile."
    return Remedy(advice, regained(case, finding), changes_results=True)


def died(case: Case, finding: Finding) -> Remedy:
    advice = "A DataLoader does not replace its workers; if memory ran out, lower num_workers."
    return Remedy(advice, uninterrupted_rate(case, finding, dead=True))


def startup(case: Case, finding: Finding) -> Remedy:
    advice = "Keep one process and one loader for many slides, or prepare the next one early."
    if case.first_pass > finding.cost / 2 or len(case.lane.loader_starts) == 1:
        advice = "That is paid once, so profile a longer run."
    return Remedy(advice, regained(case, finding))


def model(case: Case, finding: Finding) -> Remedy:
    return _useful(case, change.half_precision) or faster_model(case, (change.AUTOCAST,))

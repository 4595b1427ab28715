"""Causes in the machine around the run. Each can slow the workers, the loop, or both."""

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.blame import Part
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.metrics.workers import TimeSplit
from wsiprof.units import number, percent, plural


def describe_split(who: str, split: TimeSplit) -> str:
    return (
        f"{who} {percent(split.cpu)} on a core, {percent(split.run_queue)} queueing for one and"
        f" {percent(split.blocked)} blocked."
    )


def workers_evidence(case: Case) -> list[str]:
    split = case.waited.split
    return [case.waiting, *([describe_split("Meanwhile jobs are", split)] if split else [])]


def loop_evidence(case: Case) -> list[str]:
    return [describe_split("The loop is", case.loop_split)] if case.loop_split else []


def _finding(case: Case, part: Part, sign: str, of_jobs: float, of_loop: float) -> Finding | None:
    """`of_jobs` and `of_loop` are the least shares of time at which the cause holds."""
    share, loop_cost = getattr(case.in_workers, part), case.host_share * getattr(case.in_loop, part)
    in_workers, in_loop = share >= of_jobs, loop_cost >= of_loop
    if not (in_workers or in_loop):
        return None
    evidence = [sign]
    if in_workers:
        evidence += workers_evidence(case)
    if in_loop:
        evidence += loop_evidence(case)
    return Finding(case.waited.on_jobs * share + loop_cost, evidence, part)


def cpu_quota(case: Case) -> Finding | None:
    sign = (
        f"A quota of {number(case.machine.cpu_quota)} cores stops the run in"
        f" {percent(case.surroundings.throttled)} of its periods."
    )
    return _finding(case, "quota", sign, limit.WORKER_SHARE, limit.LOOP_COST)


def cpu_contention(case: Case) -> Finding | None:
    around, cores = case.surroundings, plural(case.machine.usable_cores, "core")
    if (around.stolen_cores or 0) > (around.other_cores or 0):
        sign = f"The hypervisor takes {number(around.stolen_cores)} of the run's {cores}."
    elif around.other_cores is None:
        sign = f"The run queues for its {cores}, though it does not fill them itself."
    else:
        sign = f"Other processes take {number(around.other_cores)} of the run's {cores}."
    return _finding(case, "contention", sign, limit.WORKER_SHARE, limit.CONTENTION_COST)


def memory_pressure(case: Case) -> Finding | None:
    around = case.surroundings
    whose = "this job's cgroup" if around.memory_scope == "cgroup" else "the host"
    sign = f"Tasks in {whose} stall on memory {percent(around.memory_psi)} of the time"
    if (case.from_disk or 0) >= limit.MEMORY_FROM_DISK:
        sign += f", and {percent(case.from_disk)} of the run's reads miss the page cache"
    elif case.major_faults_per_second:
        sign += f", and the run takes {number(case.major_faults_per_second)} major faults a second"
    return _finding(case, "memory", f"{sign}.", limit.MEMORY_SHARE, limit.LOOP_COST)

"""Why a GPU that has tiles to work on is slow."""

import numpy as np

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.timeline.series import ratio, total
from wsiprof.units import number, percent, plural

# NVML's clock-event bits. Idling is no throttling.
POWER_CAP, SET_CLOCKS = 0x4, 0x2
SLOWDOWNS = {0x60: "heat", 0x80: "power brake", 0x8: "slowdown", 0x10: "sync"}


def shared(case: Case) -> Finding | None:
    if not case.on_gpu:
        return None
    others, taken = case.readings(case.lane.gpu_processes, "others"), case.others_busy
    if not others.any():
        return None
    sign = f"The GPU is shared with {plural(int(others.max()), 'other process')}"
    # The model's pace when it has tiles. Warm-up's is no measure if the other was there already.
    pace = ratio(ratio(case.rate, case.on_device), case.ceiling)
    if taken is None:  # With no figures by process, only a slower model shows that it is active.
        taken = 1 - (pace or 1)
        sign += f", and the model runs at {percent(pace)} of its pace in warm-up."
    else:
        sign += f", whose kernels run {percent(taken)} of the time."
    cost = case.on_device * taken
    return Finding(cost, [sign]) if cost >= limit.LOOP_COST else None


def throttled(case: Case) -> Finding | None:
    gpu, samples = case.lane.gpu, case.lane.gpu_samples
    if gpu is None or not gpu.max_sm_clock_mhz:
        return None
    reasons = {**SLOWDOWNS, SET_CLOCKS: "a clock setting"}
    if (ratio(gpu.power_limit_w, gpu.default_power_limit_w) or 1) < limit.GPU_LOWERED_POWER:
        limits = f"{number(gpu.power_limit_w)} of {number(gpu.default_power_limit_w)} W"
        reasons[POWER_CAP] = f"a power limit of {limits}"
    masks = np.nan_to_num(case.samples(samples, "clock_events")).astype(np.int64)
    held = (masks & sum(reasons)) > 0
    if not held.any() or held.mean() < limit.GPU_THROTTLED_SAMPLES:
        return None
    clock = ratio(total(case.samples(samples, "sm_clock_mhz")[held]), held.sum())
    cost = (
        (case.on_device - (case.launch_gap or 0))
        * held.mean()
        * (1 - (ratio(clock, gpu.max_sm_clock_mhz) or 1))
    )
    if cost < limit.LOOP_COST:
        return None
    why = " and ".join(name for bits, name in reasons.items() if (masks & bits).any())
    heat = np.fmax.reduce(case.samples(samples, "temperature_c"))
    evidence = [
        f"The GPU is held to {number(clock)} of {number(gpu.max_sm_clock_mhz)} MHz by {why},"
        f" in {percent(held.mean())} of samples.",
        *([] if np.isnan(heat) else [f"It reaches {heat:.0f}°C."]),
    ]
    return Finding(float(cost), evidence)


def launch_bound(case: Case) -> Finding | None:
    if (cost := (case.launch_gap or 0) * case.in_loop.own) < limit.LOOP_COST:
        return None
    batch = f" at batch {case.engine.batch_size}" if case.engine.batch_size else ""
    sign = (
        f"The model takes {percent(case.share('forward'))} of the loop's time, yet a kernel runs"
        f" for only {percent(case.window.gpu_busy)}:{batch} the GPU"
        " ends each one before the next is launched."
    )
    return Finding(cost, [sign])

"""One small rule for each cause. A rule looks at a `Case` and gives a `Finding`, or None."""

from collections.abc import Callable

from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.diagnosis.rules import gpu, loop, machine, workers

RULES: tuple[Callable[[Case], Finding | None], ...] = (
    workers.worker_died,
    workers.worker_frozen,
    machine.cpu_quota,
    machine.cpu_contention,
    machine.memory_pressure,
    workers.storage,
    loop.gil,
    workers.read_amplification,
    workers.decode,
    workers.transform,
    gpu.shared,
    gpu.throttled,
    gpu.launch_bound,
    loop.host_preprocess,
    loop.write,
    loop.startup,
    workers.unexplained_wait,
)

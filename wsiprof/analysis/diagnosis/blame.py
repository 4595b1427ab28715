"""Divides a thread's time among the causes that could have taken it, counting none twice."""

from dataclasses import dataclass
from typing import Literal

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.metrics.workers import TimeSplit
from wsiprof.analysis.timeline.series import ratio

#: The parts of a `Blame` that one cause answers for.
Part = Literal["quota", "contention", "memory", "gil", "blocked"]


@dataclass(frozen=True)
class Surroundings:
    """What went on around the run. `throttled` is a share of the quota's periods."""

    our_cores: float | None
    other_cores: float | None
    other_kernel_cores: float | None
    stolen_cores: float | None
    oversubscribed: bool
    throttled: float | None
    memory_scope: str
    memory_psi: float


@dataclass(frozen=True)
class Blame:
    """`work` is time on a core, or queueing behind the run's own work. `blocked` is the rest."""

    quota: float = 0
    contention: float = 0
    memory: float = 0
    gil: float = 0
    blocked: float = 0
    work: float = 0

    @property
    def own(self) -> float:
        """The share that no outside cause explains."""
        return 1 - self.quota - self.contention - self.memory - self.gil


def apportion(
    split: TimeSplit | None, around: Surroundings, gil_held: float, may_page: bool = True
) -> Blame:
    if split is None:
        return Blame()
    queue, blocked = split.run_queue or 0, split.blocked

    # Older kernels count a throttled thread as queueing, and newer ones as blocked.
    throttled = around.throttled or 0
    quota = min(queue + blocked, throttled) if throttled >= limit.QUOTA_THROTTLED else 0
    queue, blocked = max(0, queue - quota), blocked - max(0, quota - queue)

    ours, others, stolen = around.our_cores or 0, around.other_cores, around.stolen_cores or 0
    if others is None:
        displaced = 0 if around.oversubscribed else queue
    else:  # Were the others gone, the run could gain no more than they took.
        displaced = min(queue, ratio(others, ours + others) or 0)
    queue -= displaced

    gil = 0.0
    if gil_held >= limit.GIL_PROBES:  # The thread that holds it takes a core as well.
        gil, blocked = gil_held * (blocked + queue), (1 - gil_held) * blocked

    memory = 0.0
    if around.memory_psi and may_page:
        stalled = min(blocked + (split.kernel or 0), limit.MEMORY_STALL_PER_PSI * around.memory_psi)
        # Under memory pressure, what others do in the kernel is reclaim.
        reclaim = displaced * min(1.0, ratio(around.other_kernel_cores, others) or 0)
        memory, blocked, displaced = (
            stalled + reclaim,
            max(0, blocked - stalled),
            displaced - reclaim,
        )
    # A virtual core that the hypervisor took looks blocked. Paging causes that too, so it is last.
    by_hypervisor = min(blocked, ratio(stolen, ours + (others or 0) + stolen) or 0)
    contention, blocked = displaced + by_hypervisor, blocked - by_hypervisor
    work = max(0.0, 1 - quota - contention - gil - memory - blocked)
    return Blame(quota, contention, memory, gil, blocked, work)

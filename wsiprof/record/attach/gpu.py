"""How much of its GPU a lane's job uses, from the recorder's readings of the whole card."""

from statistics import fmean
from typing import NamedTuple

from wsiprof import events as ev
from wsiprof.events.facts import Gpu
from wsiprof.probes.job_gpu import gpu_of, has_hidden_gpu
from wsiprof.probes.nvml import Nvml
from wsiprof.units import SECOND

# A job may come to its GPU later, or move to another.
_SEARCH_NS, _CHECK_NS = 2 * SECOND, 10 * SECOND


class GpuUse(NamedTuple):
    """`share` is of time with a kernel running. Unless it `is_own`, some may be others' kernels."""

    share: float
    is_own: bool = True


class GpuWatch:
    """`cards` has the GPU of each of the job's loops, by pid, and is shared with them."""

    def __init__(self, pid: int, nvml: Nvml, cards: dict[int, str]) -> None:
        self._pid, self._nvml, self._cards = pid, nvml, cards
        self._samples: list[float] = []
        self._others_busy: float | None = 0.0
        self._due = 0
        self.gpu: Gpu | None = None
        self.is_hidden = False

    def hear(self, event: ev.Event) -> None:
        if isinstance(event, ev.GpuSample) and event.utilization is not None:
            self._samples.append(max(0.0, event.utilization - (self._others_busy or 0)))
        elif isinstance(event, ev.GpuProcesses):
            self._others_busy = event.others_busy

    def search(self, now: int) -> bool:
        """Returns whether another GPU has been found."""
        if now < self._due:
            return False
        before, self.gpu = self.gpu, gpu_of(self._nvml, self._pid) or self.gpu
        self.is_hidden = self.gpu is None and has_hidden_gpu(self._nvml, self._pid)
        self._due = now + (_CHECK_NS if self.gpu else _SEARCH_NS)
        if self.gpu:
            self._cards[self._pid] = self.gpu.uuid
        return self.gpu != before

    def take(self) -> GpuUse | None:
        """Since the last call."""
        samples, self._samples = self._samples, []
        is_alone = self.gpu is not None and [*self._cards.values()].count(self.gpu.uuid) == 1
        return (
            GpuUse(fmean(samples), is_alone and self._others_busy is not None) if samples else None
        )

    def close(self) -> None:
        self._cards.pop(self._pid, None)

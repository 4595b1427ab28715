"""The one gateway to NVML. Every failure becomes None, with its reason kept in `limits`."""

import time
from functools import partial
from typing import Any

import msgspec
import pynvml

from wsiprof.events import Event, GpuBusy, GpuProcesses, GpuSample, RunClock
from wsiprof.events.facts import Gpu
from wsiprof.units import SECOND

# A longer gap between the driver's samples is a hole in its record, not one long sample.
_MAX_SAMPLE_NS = 3 * SECOND // 2
_SAMPLE_BUFFERS = ("nvmlDeviceGetSamples", "nvmlDeviceGetProcessUtilization")
# An older driver has only the older function, which takes the same arguments.
_OLDER_FUNCTIONS = {
    "nvmlDeviceGetTemperatureV": "nvmlDeviceGetTemperature",
    "nvmlDeviceGetCurrentClocksEventReasons": "nvmlDeviceGetCurrentClocksThrottleReasons",
}


class Nvml:
    def __init__(self, library: Any = pynvml) -> None:
        self._library = library
        self.limits: dict[str, str] = {}
        self.call("NVML", "nvmlInit")

    def call(self, subject: str, function: str, *arguments: object) -> Any:
        if "NVML" in self.limits:
            return None
        try:
            return getattr(self._library, function)(*arguments)
        except Exception as error:  # A driver of another version can fail in the binding itself.
            code = getattr(error, "value", None)
            if code == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND and function in _OLDER_FUNCTIONS:
                return self.call(subject, _OLDER_FUNCTIONS[function], *arguments)
            # NOT_FOUND from a sample buffer only means that nothing is new.
            if not (code == pynvml.NVML_ERROR_NOT_FOUND and function in _SAMPLE_BUFFERS):
                self.limits.setdefault(subject, f"{function} failed: {error}")
            return None

    def handles(self) -> list[Any]:
        count = self.call("GPU list", "nvmlDeviceGetCount") or 0
        found = [self.call("GPU list", "nvmlDeviceGetHandleByIndex", i) for i in range(count)]
        return [handle for handle in found if handle is not None]

    def find(self, uuid: str) -> Any:
        """Devices are matched by UUID, since CUDA and NVML number them differently."""
        for prefix in ("GPU-", "MIG-"):
            handle = self.call("GPU samples", "nvmlDeviceGetHandleByUUID", prefix + uuid)
            if handle is not None:
                self.limits.pop("GPU samples", None)
                return handle
        return None


class GpuProbe:
    def __init__(self, nvml: Nvml, handle: Any, clock: RunClock, lane: int = 0) -> None:
        self._lane = lane
        self._call, self._limits = nvml.call, nvml.limits
        self._handle = handle
        self._clock = clock
        self._last_stamp_us = 0
        self._last_process_stamp_us = time.time_ns() // 1000

    def _read(self, subject: str, name: str, *arguments: object) -> Any:
        return self._call(f"GPU {subject}", f"nvmlDeviceGet{name}", self._handle, *arguments)

    def describe(self, gpu: Gpu) -> Gpu:
        limit_mw = self._read("power limit", "EnforcedPowerLimit")
        default_mw = self._read("power limit", "PowerManagementDefaultLimit")
        return msgspec.structs.replace(
            gpu,
            driver=self._call("GPU driver", "nvmlSystemGetDriverVersion"),
            power_limit_w=None if limit_mw is None else limit_mw / 1000,
            default_power_limit_w=None if default_mw is None else default_mw / 1000,
            max_sm_clock_mhz=self._read("clocks", "MaxClockInfo", pynvml.NVML_CLOCK_SM),
        )

    def read(self) -> list[Event]:
        rates = self._read("utilisation", "UtilizationRates")
        memory = self._read("memory", "MemoryInfo")
        power_mw = self._read("power", "PowerUsage")
        sample = GpuSample(
            t=self._clock.now(),
            lane=self._lane,
            utilization=None if rates is None else rates.gpu / 100,
            memory_bytes=None if memory is None else memory.used,
            power_w=None if power_mw is None else power_mw / 1000,
            sm_clock_mhz=self._read("clocks", "ClockInfo", pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=self._read("clocks", "ClockInfo", pynvml.NVML_CLOCK_MEM),
            temperature_c=self._read("temperature", "TemperatureV", pynvml.NVML_TEMPERATURE_GPU),
            clock_events=self._read("clock events", "CurrentClocksEventReasons"),
        )
        return [*self._read_busy(), sample]

    def read_processes(self, ours: set[int], own_count: int) -> GpuProcesses | None:
        """`ours` are the run's pids, of which `own_count` are known to use this GPU.

        In a container NVML may give the host's pids. Then the busiest are taken to be ours, which
        can understate a stranger but never invents one.
        """
        running = self._read("processes", "ComputeRunningProcesses")
        if running is None:
            return None
        pids = [process.pid for process in running]
        recognised = not ours.isdisjoint(pids)
        others = len(pids) - (sum(pid in ours for pid in pids) if recognised else own_count)
        reading = partial(GpuProcesses, t=self._clock.now(), lane=self._lane, others=max(0, others))
        if others <= 0:
            return reading(others_busy=0.0)
        samples = self._read("use by process", "ProcessUtilization", self._last_process_stamp_us)
        if "GPU use by process" in self._limits:
            return reading()
        shares = {sample.pid: sample.smUtil / 100 for sample in samples or ()}
        self._last_process_stamp_us = max(
            [self._last_process_stamp_us, *(sample.timeStamp for sample in samples or ())]
        )
        if recognised:
            theirs = [share for pid, share in shares.items() if pid not in ours]
        else:
            theirs = sorted(shares.values(), reverse=True)[own_count:]
        return reading(others_busy=min(1.0, sum(theirs)))

    def _read_busy(self) -> list[GpuBusy]:
        """The driver's own samples. Unlike a polled value, each says which span it covers."""
        kind = pynvml.NVML_GPU_UTILIZATION_SAMPLES
        _, samples = self._read("busy", "Samples", kind, self._last_stamp_us) or (None, [])
        wall_to_run = self._clock.now() - time.time_ns()
        spans = []
        for sample in sorted(samples, key=lambda sample: sample.timeStamp):
            start, end = (us * 1000 + wall_to_run for us in (self._last_stamp_us, sample.timeStamp))
            if start >= 0 and 0 < end - start <= _MAX_SAMPLE_NS:
                spans.append(
                    GpuBusy(
                        t=end, lane=self._lane, start=start, fraction=sample.sampleValue.uiVal / 100
                    )
                )
            self._last_stamp_us = max(self._last_stamp_us, sample.timeStamp)
        return spans

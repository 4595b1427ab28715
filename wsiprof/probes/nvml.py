"""The one gateway to NVML. Every failure becomes None, with its reason kept in `limits`."""

import time
from typing import Any

import msgspec
import pynvml

from wsiprof.events import Event, GpuBusy, GpuSample, RunClock
from wsiprof.events.facts import Gpu
from wsiprof.units import SECOND

# A longer gap between the driver's samples is a hole in its record, not one long sample.
_MAX_SAMPLE_NS = 3 * SECOND // 2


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
        except (pynvml.NVMLError, AttributeError) as error:
            # NOT_FOUND from the sample buffer only means that nothing is new.
            idle = getattr(error, "value", None) == pynvml.NVML_ERROR_NOT_FOUND
            if not (idle and function == "nvmlDeviceGetSamples"):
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
    def __init__(self, nvml: Nvml, handle: Any, clock: RunClock) -> None:
        self._call = nvml.call
        self._handle = handle
        self._clock = clock
        self._last_stamp_us = 0

    def _read(self, subject: str, name: str, *arguments: object) -> Any:
        return self._call(f"GPU {subject}", f"nvmlDeviceGet{name}", self._handle, *arguments)

    def describe(self, gpu: Gpu) -> Gpu:
        limit_mw = self._read("power limit", "EnforcedPowerLimit")
        return msgspec.structs.replace(
            gpu,
            driver=self._call("GPU driver", "nvmlSystemGetDriverVersion"),
            power_limit_w=None if limit_mw is None else limit_mw / 1000,
            max_sm_clock_mhz=self._read("clocks", "MaxClockInfo", pynvml.NVML_CLOCK_SM),
        )

    def read(self) -> list[Event]:
        rates = self._read("utilisation", "UtilizationRates")
        memory = self._read("memory", "MemoryInfo")
        power_mw = self._read("power", "PowerUsage")
        sample = GpuSample(
            t=self._clock.now(),
            utilization=None if rates is None else rates.gpu / 100,
            memory_bytes=None if memory is None else memory.used,
            power_w=None if power_mw is None else power_mw / 1000,
            sm_clock_mhz=self._read("clocks", "ClockInfo", pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=self._read("clocks", "ClockInfo", pynvml.NVML_CLOCK_MEM),
            temperature_c=self._read("temperature", "Temperature", pynvml.NVML_TEMPERATURE_GPU),
            # The older name of the clock-event reasons, which old and new drivers both have.
            clock_events=self._read("clock events", "CurrentClocksThrottleReasons"),
        )
        return [*self._read_busy(), sample]

    def _read_busy(self) -> list[GpuBusy]:
        """The driver's own samples. Unlike a polled value, each says which span it covers."""
        kind = pynvml.NVML_GPU_UTILIZATION_SAMPLES
        _, samples = self._read("busy", "Samples", kind, self._last_stamp_us) or (None, [])
        wall_to_run = self._clock.now() - time.time_ns()
        spans = []
        for sample in sorted(samples, key=lambda sample: sample.timeStamp):
            start, end = (us * 1000 + wall_to_run for us in (self._last_stamp_us, sample.timeStamp))
            if start >= 0 and 0 < end - start <= _MAX_SAMPLE_NS:
                spans.append(GpuBusy(t=end, start=start, fraction=sample.sampleValue.uiVal / 100))
            self._last_stamp_us = max(self._last_stamp_us, sample.timeStamp)
        return spans

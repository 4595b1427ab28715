import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest

from wsiprof import events as ev
from wsiprof.probes.cores import CoreProbe
from wsiprof.probes.nvml import GpuProbe, Nvml
from wsiprof.probes.pressure import PressureProbe
from wsiprof.probes.processes import TreeProbe, TreeReading
from wsiprof.probes.sampler import Sampler
from wsiprof.system import cgroup
from wsiprof.units import MIB, MS, SECOND

from scripted import Script
from support import needs_gpu


def proc_with(tmp_path, membership, kind, options, files):
    """A stand-in for /proc/self that points at a cgroup tree of plain files."""
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(f"1 1 0:1 / {tmp_path}/fs rw - {kind} cgroup {options}\n")
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(text)
    return tmp_path


def test_a_quota_on_an_ancestor_limits_the_cores(tmp_path):
    files = {"job/cpu.max": "50000 100000\n", "job/step/cpu.max": "max 100000\n"}
    proc = proc_with(tmp_path, "0::/job/step", "cgroup2", "rw", files)
    assert (cgroup.cpu_quota(proc), cgroup.usable_cores(proc)) == (0.5, 1)


@pytest.mark.parametrize(("quota", "cores"), [("300000", 3), ("-1", None)])
def test_a_v1_quota_is_read(tmp_path, quota, cores):
    files = {"job/cpu.cfs_quota_us": f"{quota}\n", "job/cpu.cfs_period_us": "100000\n"}
    proc = proc_with(tmp_path, "4:cpu,cpuacct:/job", "cgroup", "rw,cpu,cpuacct", files)
    assert cgroup.cpu_quota(proc) == cores


def test_a_memory_limit_on_an_ancestor_counts(tmp_path):
    files = {"job/memory.max": "1000000", "job/step/memory.max": "max"}
    assert cgroup.usable_memory(proc_with(tmp_path, "0::/job/step", "cgroup2", "rw", files)) == 1e6


@pytest.mark.parametrize(
    ("membership", "kind", "options", "file"),
    [
        ("0::/job", "cgroup2", "rw", "job/memory.events"),
        ("4:memory:/job", "cgroup", "rw,memory", "job/memory.oom_control"),
    ],
)
def test_kills_for_want_of_memory_are_counted(tmp_path, membership, kind, options, file):
    proc = proc_with(tmp_path, membership, kind, options, {file: "under_oom 0\noom_kill 3\n"})
    assert cgroup.oom_kills(proc) == 3


def test_affinity_limits_the_default_workers():
    code = "from wsiprof.engine.loading.budget import *; print(default_workers('none'))"
    one_core = {min(os.sched_getaffinity(0))}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], preexec_fn=lambda: os.sched_setaffinity(0, one_core)
    )
    assert int(printed) == 1


def test_pressure_totals_are_read_and_gaps_explained(tmp_path):
    text = (
        "some avg10=0.00 avg60=0.00 avg300=0.00 total=7\nfull avg10=0.00 avg60=0 avg300=0 total=0\n"
    )
    for name in ("cpu", "io"):
        (tmp_path / name).write_text(text)
    probe = PressureProbe.for_host(tmp_path)
    assert probe.read() == ev.Pressure(cpu_some=7, io_some=7, io_full=0)
    assert "memory" in probe.reason
    v1_only = PressureProbe.for_cgroup(proc_with(tmp_path, "4:cpu:/", "cgroup", "rw,cpu", {}))
    assert v1_only.read() is None
    assert "cgroup v2" in v1_only.reason


def test_the_tree_counts_a_grandchilds_cpu_and_memory():
    work = (
        "import time\nheld = b'x' * (200 << 20)\n"
        "while time.process_time() < 0.5: pass\nprint(flush=True)\ninput()"
    )
    parent = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", parent, work], **pipes) as process:
        process.stdout.readline()
        reading = TreeProbe(process.pid).read()
        process.communicate(b"\n")
    assert len(reading.states) == 2
    assert reading.cpu_ns > 0.45 * SECOND
    assert 200 * MIB < reading.rss_bytes < 300 * MIB
    assert TreeProbe(process.pid).read() is None


class FakeDriver:
    """NVML for a GPU with the UUID "0". Functions that are not defined here are unsupported."""

    def __init__(self, **functions):
        self.__dict__.update(functions)

    def nvmlInit(self):
        pass

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if uuid != "GPU-0":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return "handle"

    def __getattr__(self, name):
        assert hasattr(pynvml, name), f"pynvml has no {name}"

        def unsupported(*_):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

        return unsupported


def sample_gpu(driver, ticks=1):
    sampler = Sampler(
        os.getpid(), ev.RunClock(time.monotonic_ns() - 10 * SECOND), lambda: Nvml(driver)
    )
    sampler.observe(next(e for e in Script().events if isinstance(e, ev.EngineReady)))
    events = [event for _ in range(ticks) for event in sampler.tick()]
    limits = {event.subject: event.reason for event in events if isinstance(event, ev.Limit)}
    return events, limits


def test_an_unsupported_reading_is_none_with_a_reason_and_the_rest_go_on():
    events, limits = sample_gpu(FakeDriver(nvmlDeviceGetPowerUsage=lambda _: 250_000))
    (sample,) = [event for event in events if isinstance(event, ev.GpuSample)]
    assert (sample.power_w, sample.utilization) == (250, None)
    assert "Not Supported" in limits["GPU utilisation"]


def absent(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


@pytest.mark.parametrize(
    ("has_new", "has_old", "expected"),
    [(True, True, (61, 4)), (False, True, (60, 2)), (False, False, (None, None))],
)
def test_functions_that_nvml_will_remove_serve_only_older_drivers(has_new, has_old, expected):
    driver = FakeDriver(
        nvmlDeviceGetTemperatureV=(lambda handle, sensor: 61) if has_new else absent,
        nvmlDeviceGetCurrentClocksEventReasons=(lambda handle: 4) if has_new else absent,
        nvmlDeviceGetTemperature=(lambda handle, sensor: 60) if has_old else absent,
        nvmlDeviceGetCurrentClocksThrottleReasons=(lambda handle: 2) if has_old else absent,
    )
    events, limits = sample_gpu(driver)
    (sample,) = [event for event in events if isinstance(event, ev.GpuSample)]
    assert (sample.temperature_c, sample.clock_events) == expected
    assert ("GPU temperature" in limits, "GPU clock events" in limits) == (not has_old,) * 2


@needs_gpu
def test_a_real_gpu_gives_its_temperature_and_clock_events():
    nvml = Nvml()
    handle = nvml.handles()[0]
    sample = GpuProbe(nvml, handle, ev.RunClock()).read()[-1]
    assert not nvml.limits.keys() & {"GPU temperature", "GPU clock events"}, nvml.limits
    assert 5 < sample.temperature_c < 110
    assert 0 <= sample.clock_events < 1 << 16
    if int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0]) < 570:
        pytest.skip("the readings are right, but may have come from the older functions")
    direct = pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU)
    assert sample.temperature_c == pytest.approx(direct, abs=5)
    assert 0 <= pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle) < 1 << 16


def test_a_missing_driver_is_a_limit():
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    events, limits = sample_gpu(FakeDriver(nvmlInit=missing))
    assert "Not Found" in limits["NVML"]
    assert not any(isinstance(event, ev.GpuSample) for event in events)


def test_each_of_the_drivers_samples_is_taken_once_with_its_span():
    now_us = time.time_ns() // 1000
    buffer = [
        SimpleNamespace(timeStamp=now_us - ago, sampleValue=SimpleNamespace(uiVal=value))
        for ago, value in ((400_000, 10), (200_000, 20), (0, 30))
    ]

    def samples(handle, kind, since):
        if not (new := [sample for sample in buffer if sample.timeStamp > since]):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return None, new

    events, limits = sample_gpu(FakeDriver(nvmlDeviceGetSamples=samples), ticks=3)
    spans = [(e.t - e.start, e.fraction) for e in events if isinstance(e, ev.GpuBusy)]
    assert spans == [(200 * MS, 0.2), (200 * MS, 0.3)]
    assert "GPU busy" not in limits


def test_throttling_is_read_from_the_group_that_holds_the_limit(tmp_path):
    files = {
        "job/cpu.max": "25000 100000\n",
        "job/cpu.stat": "usage_usec 1\nnr_periods 50\nnr_throttled 48\n",
        "job/step/cpu.stat": "usage_usec 1\nnr_periods 0\nnr_throttled 0\n",
    }
    probe = CoreProbe(proc_with(tmp_path, "0::/job/step", "cgroup2", "rw", files))
    reading = probe.read(TreeReading(), ())
    assert (reading["quota_periods"], reading["throttled_periods"]) == (50, 48)


@pytest.mark.parametrize(
    ("busy", "others", "others_busy"),
    [
        ({os.getpid(): 20, 2**30: 70}, 1, 0.7),
        ({2**30: 70, 2**30 + 1: 20}, 1, 0.2),
        ({2**30: 90}, 0, 0),
    ],
    ids=["a stranger", "a stranger among the host's pids", "alone, under the host's pid"],
)
def test_other_processes_on_the_gpu(busy, others, others_busy):
    listed = [SimpleNamespace(pid=pid, smUtil=use, timeStamp=1) for pid, use in busy.items()]
    driver = FakeDriver(
        nvmlDeviceGetComputeRunningProcesses=lambda _: listed,
        nvmlDeviceGetProcessUtilization=lambda *_: listed,
    )
    last = [e for e in sample_gpu(driver, ticks=6)[0] if isinstance(e, ev.GpuProcesses)][-1]
    assert (last.others, last.others_busy) == (others, others_busy)


def test_a_gpu_that_falls_off_the_bus_midway_is_a_limit():
    readings = [250_000]

    def power(_):
        if not readings:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return readings.pop()

    events, limits = sample_gpu(FakeDriver(nvmlDeviceGetPowerUsage=power), ticks=3)
    assert [e.power_w for e in events if isinstance(e, ev.GpuSample)] == [250, None, None]
    assert "lost" in limits["GPU power"]


def test_a_mig_slice_is_found_and_gives_what_it_has():
    def find(uuid):
        if uuid != "MIG-0":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return "slice"

    memory = pynvml.c_nvmlMemory_t(used=7)
    driver = FakeDriver(nvmlDeviceGetHandleByUUID=find, nvmlDeviceGetMemoryInfo=lambda _: memory)
    events, limits = sample_gpu(driver)
    (sample,) = [event for event in events if isinstance(event, ev.GpuSample)]
    assert (sample.memory_bytes, sample.utilization) == (7, None)
    assert "GPU busy" in limits
    assert "GPU samples" not in limits


@pytest.mark.parametrize(
    "probe",
    [
        "TreeProbe.read",
        "TreeProbe.rescan",
        "CoreProbe.__init__",
        "CoreProbe.read",
        "ThreadsProbe.read",
        "PressureProbe.for_cgroup",
        "PressureProbe.read",
        "GpuProbe.describe",
        "GpuProbe.read",
        "GpuProbe.read_processes",
        "StackProbe.collect",
        "StackProbe.stop_sampling",
    ],
)
def test_a_probe_that_raises_is_one_limit_and_sampling_goes_on(monkeypatch, probe):
    def fail(*_, **__):
        raise KeyError("unforeseen")

    monkeypatch.setattr(f"wsiprof.probes.sampler.{probe}", fail)
    sampler = Sampler(os.getpid(), ev.RunClock(), lambda: Nvml(FakeDriver()))
    for event in Script().events:
        sampler.observe(event)
    events = [event for _ in range(6) for event in sampler.tick()] + sampler.close()
    assert sum(isinstance(event, ev.SystemSample) for event in events) == 3
    told = [e.subject for e in events if isinstance(e, ev.Limit) and "unforeseen" in e.reason]
    assert len(told) == len(set(told)) > 0

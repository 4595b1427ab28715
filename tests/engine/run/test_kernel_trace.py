import pytest

from wsiprof.engine.run.kernel_trace import summarise_trace

from support import needs_gpu, record


def event(category, name, start_ms, end_ms, **args):
    times = {"ts": start_ms * 1000, "dur": (end_ms - start_ms) * 1000}
    return {"cat": category, "name": name, "args": args, **times}


def test_duty_cycles_count_overlapping_work_once():
    events = [
        event("kernel", "gemm", 0, 400),
        event("kernel", "norm", 300, 500),
        event("kernel", "gemm", 700, 800),
        event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 450, 650, bytes=3000),
        event("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 800, 810, bytes=40),
        event("gpu_memcpy", "Memcpy DtoD (Device -> Device)", 900, 950, bytes=9),
        event("cuda_runtime", "cudaLaunchKernel", 0, 1000),
    ]
    trace = summarise_trace(events, seconds=1, tiles=10, on_gpu=True)
    shares = trace.compute_fraction, trace.host_to_device_fraction, trace.device_to_host_fraction
    assert (*shares, trace.overlap_fraction) == pytest.approx((0.6, 0.2, 0.01, 0.05))
    assert (trace.host_to_device_bytes_per_tile, trace.device_to_host_bytes_per_tile) == (300, 4)
    assert [(k.name, k.calls, k.total_ms) for k in trace.top_kernels] == [
        ("gemm", 2, 500),
        ("norm", 1, 200),
    ]


@needs_gpu
def test_the_bytes_moved_are_the_tiles_and_their_embeddings(slide):
    flags = ["--model", "resnet18", "--weights", "random", "--embeddings", "out", "--kernel-trace"]
    flags += ["--decode", "cpu"]  # Or the stored blocks would be moved, and not the pixels.
    trace = record("s.json", "--slide", slide, *flags).summary["kernel_trace"]
    assert trace["host_to_device_bytes_per_tile"] == 224 * 224 * 3
    assert trace["device_to_host_bytes_per_tile"] == pytest.approx(512 * 4, rel=0.15)

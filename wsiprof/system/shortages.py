"""Running out of memory or of processes, which libraries report in many ways, or not at all."""

import os
import re
import resource

from wsiprof.system import cgroup
from wsiprof.units import size

# Python's words, OpenBLAS's, OpenMP's, and those of C++ and GLib.
_NO_THREAD = re.compile(
    r"can't start new thread|pthread_create failed|blas_thread_init|Thread creation failed"
    r"|Cannot create thread|what\(\): +Resource temporarily unavailable"
    r"|(Runtime|BlockingIO)Error: (\[Errno 11\] )?Resource temporarily unavailable"
)
_NO_MEMORY = re.compile(r"^\w*MemoryError\b|DefaultCPUAllocator|Cannot allocate memory")


def out_of_memory() -> str:
    return (
        f"memory ran out, of {size(cgroup.usable_memory())}; lower --workers, --batch-size or"
        " --prefetch, or ask for more memory"
    )


def out_of_processes() -> str:
    allowed, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    limits = {"ulimit -u": allowed, "the cgroup's pids.max": cgroup.process_limit() or -1}
    known = ", ".join(f"{name} is {value:,}" for name, value in limits.items() if value >= 0)
    return (
        f"the limit on processes and threads was reached ({known or 'see ulimit -u'}); raise it,"
        " or lower --workers and set OMP_NUM_THREADS=1"
    )


def load_numpy_alone() -> None:
    """OpenBLAS starts a thread for each core as it loads, and sends SIGINT if one is refused."""
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        try:
            import numpy  # noqa: F401
        finally:
            del os.environ["OPENBLAS_NUM_THREADS"]  # A model on the CPU may need those threads.


def lacks_threads(printed: str) -> bool:
    return _NO_THREAD.search(printed) is not None


def explain(error: BaseException | None) -> str | None:
    """The shortage behind an error, which may have been reworded on its way here."""
    if error is None:
        return None
    text = f"{type(error).__name__}: {error}"
    if lacks_threads(text):
        return out_of_processes()
    return out_of_memory() if _NO_MEMORY.search(text) else explain(error.__context__)

"""Every cause that a verdict can name: its title, its rule and its remedies.

A new cause is one rule and one row here. A session saves a cause by its key, as plain text, so one
from a later release still opens; `Cause.of` gives None for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import assert_never

from wsiprof.analysis.diagnosis import engine_remedies as engine
from wsiprof.analysis.diagnosis import remedies as either
from wsiprof.analysis.diagnosis import script_remedies as script
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.diagnosis.remedies import FindRemedy, Remedy, plainly
from wsiprof.analysis.diagnosis.rules import gpu, loop, machine, threads, workers


@dataclass(frozen=True, kw_only=True)
class Row:
    key: str
    title: str
    #: None for the cause that is left when no rule holds, and for the one that is no loop's.
    rule: Callable[[Case], Finding | None] | None
    #: What to do in wsiprof's own engine, and in somebody's script.
    engine: FindRemedy
    script: FindRemedy
    #: It is always named, but leads only if it cost much.
    interrupts: bool = False
    #: It is not the run's doing, so the flags for the other causes are offered as well.
    from_outside: bool = False


class Cause(Enum):
    """Of two that cost the same, the earlier leads."""

    _value_: Row

    WORKER_DIED = Row(
        key="worker-died",
        title="WORKER DIED",
        rule=workers.worker_died,
        engine=engine.died,
        script=script.died,
        interrupts=True,
    )
    WORKER_FROZEN = Row(
        key="worker-frozen",
        title="WORKER FROZEN",
        rule=workers.worker_frozen,
        engine=either.frozen,
        script=either.frozen,
        interrupts=True,
    )
    CPU_QUOTA = Row(
        key="cpu-quota",
        title="CPU QUOTA",
        rule=machine.cpu_quota,
        engine=either.cpu_quota,
        script=either.cpu_quota,
        from_outside=True,
    )
    CPU_CONTENTION = Row(
        key="cpu-contention",
        title="CPU CONTENTION",
        rule=machine.cpu_contention,
        engine=either.cpu_contention,
        script=either.cpu_contention,
        from_outside=True,
    )
    MEMORY_PRESSURE = Row(
        key="memory-pressure",
        title="MEMORY PRESSURE",
        rule=machine.memory_pressure,
        engine=either.memory_pressure,
        script=either.memory_pressure,
        from_outside=True,
    )
    STORAGE = Row(
        key="storage",
        title="STORAGE-BOUND",
        rule=workers.storage,
        engine=engine.storage,
        script=script.storage,
    )
    GIL = Row(
        key="gil",
        title="GIL",
        rule=loop.gil,
        engine=either.gil,
        script=either.gil,
    )
    THREAD_OVERSUBSCRIPTION = Row(
        key="thread-oversubscription",
        title="TOO MANY THREADS",
        rule=threads.oversubscription,
        engine=either.one_thread_each,
        script=either.one_thread_each,
    )
    GC = Row(
        key="gc",
        title="GARBAGE COLLECTION",
        rule=loop.garbage,
        engine=script.gc,
        script=script.gc,
    )
    READ_AMPLIFICATION = Row(
        key="read-amplification",
        title="READ AMPLIFICATION",
        rule=workers.read_amplification,
        engine=engine.amplification,
        script=script.amplification,
    )
    DECODE = Row(
        key="decode",
        title="DECODE-BOUND",
        rule=workers.decode,
        engine=engine.decode,
        script=script.decode,
    )
    TRANSFORM = Row(
        key="transform",
        title="TRANSFORM-BOUND",
        rule=workers.transform,
        engine=script.transform,
        script=script.transform,
    )
    COLLATE = Row(
        key="collate",
        title="COLLATE-BOUND",
        rule=workers.collate,
        engine=script.collate,
        script=script.collate,
    )
    GPU_SHARED = Row(
        key="gpu-shared",
        title="GPU SHARED",
        rule=gpu.shared,
        engine=either.gpu_shared,
        script=either.gpu_shared,
        from_outside=True,
    )
    GPU_THROTTLED = Row(
        key="gpu-throttled",
        title="GPU THROTTLED",
        rule=gpu.throttled,
        engine=either.gpu_throttled,
        script=either.gpu_throttled,
    )
    LAUNCH_BOUND = Row(
        key="launch-bound",
        title="LAUNCH-BOUND",
        rule=gpu.launch_bound,
        engine=engine.launch_bound,
        script=script.launch_bound,
    )
    HOST_PREPROCESS = Row(
        key="host-preprocess",
        title="HOST PREPROCESS",
        rule=loop.host_preprocess,
        engine=engine.preprocess,
        script=script.preprocess,
    )
    WRITE = Row(
        key="write",
        title="WRITE-BOUND",
        rule=loop.write,
        engine=plainly("Put --embeddings on faster storage."),
        script=script.write,
    )
    POST_PROCESS = Row(
        key="post-process",
        title="POST-PROCESS",
        rule=loop.post_process,
        engine=script.post_process,
        script=script.post_process,
    )
    STARTUP = Row(
        key="startup",
        title="STARTUP",
        rule=loop.startup,
        engine=engine.startup,
        script=script.startup,
    )
    OUTSIDE_LOOP = Row(
        key="outside-loop",
        title="OUTSIDE THE LOOP",
        rule=None,
        engine=either.outside_loop,
        script=either.outside_loop,
    )
    UNKNOWN = Row(
        key="unknown",
        title="CAUSE UNKNOWN",
        rule=workers.unexplained_wait,
        engine=either.unknown,
        script=either.unknown,
    )
    MODEL = Row(
        key="model",
        title="MODEL-BOUND",
        rule=None,
        engine=engine.model,
        script=script.model,
    )

    @property
    def key(self) -> str:
        return self.value.key

    @classmethod
    def of(cls, key: str) -> "Cause | None":
        return next((cause for cause in cls if cause.key == key), None)

    def remedy(self, case: Case, finding: Finding) -> Remedy:
        match case.origin.remedies:
            case "engine":
                return self.value.engine(case, finding)
            case "script":
                return self.value.script(case, finding)
            case other:
                assert_never(other)


def find_causes(case: Case) -> dict[Cause, Finding]:
    """Those whose rules hold."""
    return {
        cause: finding for cause in Cause if (rule := cause.value.rule) and (finding := rule(case))
    }


def title_of(key: str) -> str:
    cause = Cause.of(key)
    return cause.value.title if cause else key.replace("-", " ").upper()

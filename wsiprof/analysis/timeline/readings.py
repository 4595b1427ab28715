"""A lane's tables: one for each kind of event that is all numbers."""

from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsiprof import events as ev
from wsiprof.analysis.timeline.series import Floats, Series, unpack
from wsiprof.analysis.timeline.tallies import SlideTallies
from wsiprof.events.rollups import Sketch

NAMED_STAGE = "stage:"
#: What `waits.wait_causes` works out for batches that are about to be merged.
_WAIT_CAUSES = ("idle_wait_ns", "startup_wait_ns", "between_ns")
_NOT_READINGS = ("t", "lane", "loop", "merged")
# A script may put a slide's id in the name.
_MAX_NAMED_STAGES, _OTHER_STAGES = 100, "further stages"


class MergedRows(NamedTuple):
    """A table's new columns, and for each new row the last of the old rows that are in it."""

    columns: dict[str, Floats]
    lasts: NDArray[np.intp]


def _numeric_fields(kind: type[ev.Event]) -> tuple[str, ...]:
    others = (name for name in kind.__struct_fields__ if name not in _NOT_READINGS)
    return ("t", *others)


class Readings:
    """The part of a `Lane` that a roll-up merges."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._tables: dict[type[ev.Event], tuple[Series, attrgetter[Any]]] = {}
        self.batches = self._table(ev.Batch, _WAIT_CAUSES)
        self.jobs = self._table(ev.WorkerBatch)
        self.opens = self._table(ev.ReaderOpen)
        self.waits = self._table(ev.Waiting)
        self.loader_starts = self._table(ev.LoaderStarted)
        self.loader_ends = self._table(ev.LoaderEnded)
        self.loop_samples = self._table(ev.LoopSample)
        self.gpu_samples = self._table(ev.GpuSample)
        self.gpu_busy = self._table(ev.GpuBusy)
        self.gpu_processes = self._table(ev.GpuProcesses)
        self.named_stages: dict[str, Series] = defaultdict(lambda: Series(("t", "start")))
        self.gil = Series(("t", "wait_ns"))
        self.gil_holders: list[str | None] = []
        self.tallies = SlideTallies(self.batches, self.jobs)
        #: The longest span of a merged row, or 0 while there is none.
        self.bucket_ns = 0
        #: The durations that went into merged rows.
        self.merged_stages: dict[str, Sketch] = {}

    def _table(self, kind: type[ev.Event], derived: tuple[str, ...] = ()) -> Series:
        names = _numeric_fields(kind)
        self._tables[kind] = Series(names, derived), attrgetter(*names)
        return self._tables[kind][0]

    @property
    def tables(self) -> dict[str, Series]:
        """By the kind of event that fills each."""
        tables = {ev.kind_name(kind.__name__): table for kind, (table, _) in self._tables.items()}
        tables |= {NAMED_STAGE + name: timed for name, timed in self.named_stages.items()}
        return tables | {"gil_probe": self.gil}

    @property
    def batches_end(self) -> int:
        return int(self.batches["t"][-1]) if len(self.batches) else 0

    def is_merged(self, start: float, end: float) -> bool:
        """Whether some of the span is known only from merged rows."""
        if not self.bucket_ns:
            return False
        rows = self.batches.between(start, end)
        return bool((self.batches["merged"][rows.start : rows.stop + 1] > 1).any())

    def _add_reading(self, event: ev.Event) -> bool:
        if table := self._tables.get(type(event)):
            table[0].append(table[1](event))
            return True
        match event:
            case ev.GilProbe():
                self.gil.append((event.t, event.wait_ns))
                self.gil_holders.append(event.holder)
            case ev.TilesShared():
                self.tallies.share_out(event.shares)
            case ev.StageTimed():
                fits = event.name in self.named_stages or len(self.named_stages) < _MAX_NAMED_STAGES
                self.named_stages[event.name if fits else _OTHER_STAGES].append(
                    (event.t, event.start)
                )
            case ev.PackedRows() if event.table.startswith(NAMED_STAGE):
                timed = self.named_stages[event.table.removeprefix(NAMED_STAGE)]
                timed.load(unpack(event.rows, event.columns))
            case ev.PackedRows() if event.table in self.tables:
                self.tables[event.table].load(unpack(event.rows, event.columns))
            case _:
                return False
        return True

    def _restore_readings(self, rollup: ev.Rollup) -> None:
        self.bucket_ns, self.merged_stages = rollup.bucket_ns, dict(rollup.stages)
        self.tallies.start_from(rollup.slides)
        self.gil_holders = list(rollup.gil_holders)

    def note_wait_causes(self, columns: Mapping[str, Floats]) -> None:
        """Keep these beside the batches, to be summed as they are merged."""
        for name, values in columns.items():
            self.batches[name][:] = values

    def merge_rows(
        self, merged: Mapping[str, MergedRows], stages: Mapping[str, Sketch], bucket_ns: int
    ) -> None:
        """`merged` is by the names of `tables`. `stages` has all the durations merged so far."""
        counted, tables = self.tallies.by_slide, self.tables
        for name, rows in merged.items():
            tables[name].load(rows.columns)
            if tables[name] is self.gil:
                self.gil_holders = [self.gil_holders[row] for row in rows.lasts.tolist()]
        self.tallies.start_from(counted)
        self.bucket_ns, self.merged_stages = bucket_ns, dict(stages)

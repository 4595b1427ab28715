"""A timeline as few events, from which the same timeline is folded again; and the way back."""

import math
from collections.abc import Iterator
from typing import Any, get_args

import msgspec

from wsiprof import events as ev
from wsiprof.analysis.diagnosis.alerts import known_verdict
from wsiprof.analysis.diagnosis.verdict import Verdict
from wsiprof.analysis.report.cohort import known_cause
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.readings import NAMED_STAGE
from wsiprof.analysis.timeline.series import unpack
from wsiprof.analysis.timeline.timeline import SCOPES, SYSTEM_TABLE, Timeline
from wsiprof.events.codec import to_builtins
from wsiprof.events.rollups import KeptStall

_KINDS = {ev.kind_name(kind.__name__): kind for kind in get_args(ev.AnyEvent)}


def pack(timeline: Timeline) -> Iterator[ev.Event]:
    yield from timeline.messages
    for subject, reason in timeline.limits.items():
        yield ev.Limit(t=0, subject=subject, reason=reason)
    yield from timeline.command.as_events()
    for lane in timeline.all_lanes:
        yield from _facts(lane)
        tables, whose = lane.tables, {"lane": lane.number, "loop": lane.loop}
        if not any(whose.values()):  # As with its events, the run's own rows name lane 0.
            tables |= {SYSTEM_TABLE: timeline.system}
        for name, table in tables.items():
            if len(table):
                columns = table.pack()
                yield ev.PackedRows(
                    t=lane.now, table=name, rows=len(table), columns=columns, **whose
                )
        yield _rollup(lane)


def _rollup(lane: Lane) -> ev.Rollup:
    return ev.Rollup(
        t=lane.now,
        lane=lane.number,
        loop=lane.loop,
        rules=RULES_VERSION,
        bucket_ns=lane.bucket_ns,
        stages=lane.merged_stages,
        slides={
            number: msgspec.structs.replace(tally, cause=known_cause(lane, number))
            for number, tally in lane.tallies.by_slide.items()
        },
        stalls=[
            KeptStall(
                **vars(stall),
                verdict=_plain(known_verdict(lane, stall)),
                detailed=stall.noticed not in lane.blurred,
            )
            for stall in lane.detector.stalls
        ],
        detector=lane.detector.state,
        gil_holders=lane.gil_holders,
    )


def _plain(verdict: Verdict | None) -> dict[str, Any] | None:
    """Less what is empty by default, since a bad day has tens of thousands."""
    if verdict is None:
        return None
    fields: dict[str, Any] = to_builtins(verdict)
    return {
        name: value for name, value in fields.items() if value or name in ("evidence", "advice")
    }


def _facts(lane: Lane) -> Iterator[ev.Event]:
    yield from lane.phases[1:]
    yield from filter(None, (lane.ready, lane.ceiling, lane.gpu_unused, lane.kernel_trace))
    if lane.gpu and lane.ready:
        yield ev.GpuIdentified(t=lane.ready.t, lane=lane.number, loop=lane.loop, gpu=lane.gpu)
    yield from filter(None, (lane.thread, lane.file_system, *lane.file_reads))
    yield from lane.slides.values()
    yield from (read for reads in lane.tiles_read.values() for read in reads)
    yield from lane.dumps
    yield from lane.stack_samples


def as_events(packed: ev.PackedRows) -> Iterator[ev.Event]:
    """The rows as the events that they came from. A merged row is one event."""
    is_stage = packed.table.startswith(NAMED_STAGE)
    if (kind := ev.StageTimed if is_stage else _KINDS.get(packed.table)) is None:
        return
    columns = unpack(packed.rows, packed.columns)
    for field in msgspec.structs.fields(kind):
        if field.name in columns and float not in (field.type, *get_args(field.type)):
            columns[field.name] = columns[field.name].round()
    required = [field.name for field in msgspec.structs.fields(kind) if field.required]
    for values in zip(*columns.values(), strict=True):
        row: dict[str, Any] = {
            name: int(value) if value.is_integer() else float(value)
            for name, value in zip(columns, values, strict=True)
            if math.isfinite(value)
        }
        row |= {"name": packed.table.removeprefix(NAMED_STAGE)}
        row |= {"lane": packed.lane, "loop": packed.loop}
        for scope in SCOPES if kind is ev.SystemSample else ():
            totals = [row.get(f"{scope}_{name}") for name in ev.Pressure.__struct_fields__]
            row[scope] = None if totals.count(None) == len(totals) else ev.Pressure(*totals)
        fields: dict[str, Any] = {name: row.get(name) for name in required}
        fields |= {name: row[name] for name in kind.__struct_fields__ if name in row}
        yield kind(**fields)

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsiprof.analysis.metrics.spans import LOOP_STAGES
from wsiprof.analysis.report.summary import summarise
from wsiprof.engine.execution.stage_clock import BatchTimes, StageClock
from wsiprof.engine.loading.loader import TileBatch
from wsiprof.engine.run.emitter import Emitter
from wsiprof.events import Batch, Dropped, End, codec

from scripted import Script

BATCH = TileBatch(0, 0, np.arange(4), np.empty(0), {}, 0, 0, False)


def test_a_host_wait_that_the_gpu_never_felt_costs_nothing():
    stage_clock = StageClock(0, writes=False)
    stage_clock.settle(BATCH, BatchTimes(0, 100, (0, 100), (0, 0)), 0, 0)
    stage_clock.note_wait(10, 80)
    batch = stage_clock.settle(BATCH, BatchTimes(100, 200, (105, 200), (80, 90)), 0, 0)
    assert (batch.loader_wait_ns, batch.ready_wait_ns, batch.copy_ns) == (0, 0, 10)
    assert (batch.preprocess_ns, batch.forward_ns, batch.write_ns) == (5, 95, None)


def test_an_idle_gpu_is_charged_to_the_loader_and_then_the_copy():
    stage_clock = StageClock(100, writes=False)
    stage_clock.note_wait(10, 150)
    batch = stage_clock.settle(BATCH, BatchTimes(165, 200, (165, 200), (152, 165)), 0, 0)
    assert (batch.loader_wait_ns, batch.ready_wait_ns, batch.forward_ns) == (50, 13, 35)


def test_decoding_on_the_gpu_is_taken_out_of_the_forward_pass():
    marks = BatchTimes(0, 100, (5, 100), decoding_ns=15)
    batch = StageClock(0, writes=False).settle(BATCH, marks, 0, 0)
    assert (batch.preprocess_ns, batch.gpu_decode_ns, batch.forward_ns) == (5, 15, 80)


spans = st.tuples(st.integers(0, 1000), st.integers(0, 1000)).map(sorted).map(tuple)


@given(st.lists(st.tuples(spans, spans, spans, spans, spans), min_size=1, max_size=6))
def test_stages_never_exceed_the_wall_time_and_batches_leave_no_gap(turns):
    stage_clock, end = StageClock(0, writes=True), 0
    for wait, write, compute, forward, copy in turns:
        stage_clock.note_wait(*wait)
        stage_clock.note_write(*write)
        batch = stage_clock.settle(BATCH, BatchTimes(*compute, forward, copy, {}, wait[0]), 0, 0)
        stages = [getattr(batch, f"{stage}_ns") for stage in LOOP_STAGES]
        assert min(stages) >= 0
        assert sum(stages) <= batch.t - batch.start
        assert batch.start == end
        end = batch.t


@given(st.lists(st.tuples(*[st.integers(1, 50_000_000)] * 6), min_size=1, max_size=20))
def test_the_reported_stages_add_up_to_the_wall_time(turns):
    script = Script()
    stage_clock, began = StageClock(script.t, writes=True), script.t
    for turn in turns:
        waited, copied, started, forward, done, end = (script.t + np.cumsum(turn)).tolist()
        stage_clock.note_wait(script.t, waited)
        marks = BatchTimes(started, end, (forward, done), (waited, copied))
        script.events.append(stage_clock.settle(BATCH, marks, 0, 0))
        script.t = end
    shares = summarise(script.timeline()).loop_fractions
    assert shares.pop("gpu_decode") is None
    stages = ("loader_wait", "ready_wait", "other", "preprocess", "forward", "write")
    spent = np.sum(turns, axis=0) / (script.t - began)
    assert shares == pytest.approx(dict(zip(stages, spent, strict=True)), abs=1e-9)
    assert sum(shares.values()) == pytest.approx(1)


def test_an_unread_pipe_drops_and_counts_instead_of_blocking():
    read_fd, write_fd = os.pipe()
    emitter = Emitter(write_fd, backlog_bytes=1000)
    batch = StageClock(0, writes=False).settle(BATCH, BatchTimes(1, 2), 0, 0)
    for _ in range(5000):
        emitter.emit(batch)
    emitter.emit(End(t=3, status="complete"))
    received = os.read(read_fd, 1 << 20)
    emitter.close()
    received += os.read(read_fd, 1 << 20)
    os.close(read_fd)
    *batches, dropped, end = map(codec.decode, received.splitlines())
    assert all(isinstance(event, Batch) for event in batches)
    assert dropped == Dropped(t=3, count=5000 - len(batches), tiles=4 * (5000 - len(batches)))
    assert end.status == "complete"

"""From the hooks' messages to batches, on a made-up clock."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsiprof import events as ev
from wsiprof.analysis.metrics.spans import LOOP_STAGES
from wsiprof.record.script import messages as m
from wsiprof.record.script.translator import Translator
from wsiprof.units import SECOND


def loader(start=0, t=0, pid=1, site=0):
    place = {"site": site, "thread": (1, "MainThread")}
    return m.Loader(pid=pid, start=start, t=t, workers=[], prefetch=0, pin_memory=False, **place)


def wait(start, end, serial, in_flight=0):
    return [
        m.Wait(pid=1, t=start, in_flight=in_flight),
        m.Waited(pid=1, start=start, t=end, serial=serial, tiles=8),
    ]


def forward(start, end, serial, fed=True, pid=1, model=None, launched=None):
    given = {"tiles": 8, "images": 8, "serial": serial, "fed": fed, "model": model}
    return m.Pass(pid=pid, start=start, t=end, launched=launched or start, **given)


def batches_of(messages):
    translator = Translator(origin=0, root=1)
    events = translator.translate(messages, 0) + translator.finish(0, succeeded=True)
    return [event for event in events if isinstance(event, ev.Batch)]


def stages(batch):
    return batch.loader_wait_ns, batch.preprocess_ns, batch.forward_ns, batch.write_ns


def test_an_ordinary_loop():
    first = [loader(0, 5), *wait(5, 30, 1), forward(40, 60, 1)]
    second = [*wait(67, 70, 2), forward(72, 92, 2), m.Wait(pid=1, t=95, in_flight=0)]
    assert [stages(b) for b in batches_of(first + second)] == [(30, 10, 20, 7), (3, 2, 20, 3)]


def test_a_wait_that_the_gpu_never_felt_costs_nothing():
    # Each batch is fetched while the one before it runs, and passes are reported late.
    messages = [loader(), *wait(0, 10, 1), *wait(12, 25, 2, in_flight=1), forward(10, 30, 1)]
    messages += [*wait(32, 70, 3, in_flight=1), forward(30, 50, 2), forward(75, 95, 3)]
    assert [stages(b) for b in batches_of(messages)] == [
        (10, 0, 20, 0),
        (0, 0, 20, 0),
        (20, 5, 20, 0),
    ]


def test_a_loader_with_no_model_still_counts_its_tiles():
    waits = [message for n in range(10) for message in wait(10 * n, 10 * n + 6, n + 1)]
    assert [(b.tiles, b.forward_ns) for b in batches_of([loader(), *waits])] == [(8, None)] * 10


@pytest.mark.parametrize(("then", "tiles"), [([], 400), ([loader(SECOND, SECOND)], 0)])
def test_passes_on_no_known_input_are_a_warm_up_only_if_a_loader_follows(then, tiles):
    passes = [forward(10 * n, 10 * n + 5, None, fed=False) for n in range(50)]
    assert sum(batch.tiles for batch in batches_of(passes + then)) == tiles


@given(st.lists(st.tuples(*[st.integers(0, 50)] * 4, st.booleans()), min_size=1, max_size=20))
def test_the_stages_of_one_loader_add_up_to_its_wall_time(turns):
    messages, host, device, late = [loader()], 0, 0, []
    for serial, (waited, before, running, after, waits_for_gpu) in enumerate(turns, start=1):
        messages += [done for done in late if done.t <= host]
        late = [done for done in late if done.t > host]
        messages += wait(host, host + waited, serial, len(late))
        host += waited + before
        start = max(host, device)
        late.append(forward(start, device := start + running, serial))
        host = (device if waits_for_gpu else host) + after
    batches = batches_of(messages + late)
    assert sum(batch.tiles for batch in batches) == 8 * len(turns)
    assert [batch.start for batch in batches] == [0, *(batch.t for batch in batches[:-1])]
    for batch in batches:
        spent = [getattr(batch, f"{stage}_ns") or 0 for stage in LOOP_STAGES]
        assert min(spent) >= 0
        assert sum(spent) == batch.t - batch.start


def test_a_parents_warm_up_is_no_lane_beside_a_child_that_works():
    warm_up = forward(0, 1, None, fed=False, pid=os.getpid())
    batches = batches_of([warm_up, loader(2, 2), *wait(2, 3, 1), forward(3, 9, 1)])
    assert [batch.tiles for batch in batches] == [8]


def model(time, number):
    known = {"name": f"Model{number}", "parameters": 1, "twin": 0, "thread": (1, "MainThread")}
    running = {"fed": True, "device": "cpu", "precision": None, "libraries": {}}
    return m.Model(pid=1, t=time, number=number, **known, **running)


def test_a_pass_that_a_gpu_reports_late_stays_in_its_own_loop():
    first = [loader(), *wait(0, 10, 1), model(10, 0), m.LoaderEnded(pid=1, t=12)]
    second = [loader(15, 15, site=1), *wait(15, 20, 2, in_flight=1), model(20, 1)]
    passes = [forward(10, 30, 1, model=0), forward(30, 50, 2, model=1, launched=20)]
    found = batches_of(first + second + passes)
    assert sorted((batch.loop, batch.tiles) for batch in found) == [(0, 8), (1, 8)]


def test_an_empty_loader_costs_the_next_one_nothing():
    first = [loader(), *wait(0, 10, 1), model(10, 0), forward(10, 20, 1, model=0)]
    empty = [m.LoaderEnded(pid=1, t=20), loader(21, 21), m.LoaderEnded(pid=1, t=22)]
    last = [loader(30, 30), *wait(30, 70, 2), model(70, 0), forward(70, 80, 2, model=0)]
    assert [batch.loader_wait_ns for batch in batches_of(first + empty + last)] == [10, 40]


def test_a_model_that_is_called_long_after_a_break_does_not_stretch_the_loop():
    later = forward(5 * SECOND, 6 * SECOND, None, model=0)
    later.tiles = 0
    messages = [loader(), *wait(0, 10, 1), model(10, 0), forward(10, 20, 1, model=0), later]
    assert [batch.t for batch in batches_of(messages)] == [20]

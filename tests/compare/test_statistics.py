import math

import numpy as np
import pytest

from wsiprof.compare import estimates
from wsiprof.compare.comparison import compare
from wsiprof.compare.entries import read_entries

from scripted import Script


def noisy(folder, seed, turn_ms=50, drift=0.1, between_runs=0.03):
    """160 CPU-bound batches, each correlated 0.9 with the last, around a level of the run's own."""
    random, script = np.random.default_rng(seed), Script(gpu=False, forward_ms=10)
    level, noise = random.normal(0, between_runs), random.normal(0, drift)
    for _ in range(160):
        noise = 0.9 * noise + random.normal(0, drift * math.sqrt(1 - 0.9**2))
        script.batches(1, wait_ms=turn_ms * math.exp(level + noise) - 10)
    return read_entries(script.end().save(folder / f"{seed}.json"), str(seed))


def against(baseline, other):
    return compare([baseline, other])[1].comparison


@pytest.mark.parametrize(("drift", "between_runs"), [(0.1, 0.03), (0.005, 0.04), (0.25, 0)])
def test_identical_runs_seldom_differ(tmp_path, drift, between_runs):
    runs = [noisy(tmp_path, seed, drift=drift, between_runs=between_runs) for seed in range(40)]
    findings = [against(*runs[first : first + 2]).finding for first in range(0, 40, 2)]
    assert findings.count("no clear difference") >= 18


def test_a_fifth_less_throughput_is_caught_and_explained(tmp_path):
    found = [against(noisy(tmp_path, n), noisy(tmp_path, 100 + n, 50 / 0.8)) for n in range(20)]
    assert sum((each.finding, each.stage) == ("slower", "loader_wait") for each in found) >= 16
    assert sum(each.low < 0.8 < each.high for each in found) >= 18


def test_a_small_change_is_clear_only_when_the_gpu_sets_the_pace(session, document):
    for gpu, finding in ((True, "slower"), (False, "no clear difference")):
        pair = session("a.json", gpu=gpu), session("b.json", gpu=gpu, forward_ms=21)
        assert document(*pair)["comparisons"][0]["finding"] == finding


def test_one_long_stall_widens_the_interval(tmp_path, session, document):
    stalled = Script().batches(20).hang(2).batches(20).end().save(tmp_path / "stalled.json")
    found = document(session("a.json"), stalled)["comparisons"][0]
    assert found["high"] / found["low"] > 2


def test_repeats_in_a_folder_narrow_the_interval_unless_they_scatter(session, document):
    for n in range(5):
        session(f"before/{n}.json", 30)
        session(f"after/{n}.json", 34)
        session(f"wild/{n}.json", 14 + 10 * n)
    single = document("before/0.json", "after/0.json")["comparisons"][0]
    pooled = document("before", "after", "wild")
    steady, wild = pooled["comparisons"]
    assert (single["finding"], steady["finding"]) == ("no clear difference", "slower")
    assert wild["high"] / wild["low"] > single["high"] / single["low"]
    assert len(pooled["entries"][0]["files"]) == 5


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (6, 2.447), (20, 2.086), (60, 2.0)])
def test_the_quantile_matches_the_tables(freedom, tabled):
    assert estimates.t_quantile(freedom) == pytest.approx(tabled, rel=0.003)

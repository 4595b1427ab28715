import gzip
import json
from collections import defaultdict
from pathlib import Path

import pytest

from wsiprof import events as ev
from wsiprof.units import MS

from scripted import Script

SESSIONS = Path(__file__).parents[1] / "sessions"


def parse(text):
    """Slices and counter values by process and track, checked against the format's rules."""
    records = json.loads(text, parse_constant=pytest.fail)["traceEvents"]
    names = {
        (record["pid"], record.get("tid")): record["args"]["name"]
        for record in records
        if record["ph"] == "M" and record["name"].endswith("_name")
    }
    tracks = defaultdict(list)
    for record in (record for record in records if record["ph"] != "M"):
        process = names[record["pid"], None]
        assert type(record["ts"]) is int and record["ts"] >= 0
        if record["ph"] == "C":
            [(unit, value)] = record["args"].items()
            tracks[process, f"{record['name']} {unit}"].append(float(value))
        else:
            assert record["ph"] == "X" and record["dur"] >= 0
            tracks[process, names[record["pid"], record["tid"]]].append(record)
    for slices in (track for track in tracks.values() if isinstance(track[0], dict)):
        ends = []
        for piece in sorted(slices, key=lambda piece: piece["ts"]):
            ends = [end for end in ends if end > piece["ts"]] + [piece["ts"] + piece["dur"]]
            assert ends[-1] == min(ends), f"{piece} crosses another slice"
    return tracks


def total_ms(slices, name):
    return sum(piece["dur"] for piece in slices if piece["name"] == name) / 1000


def test_tracks_counters_and_alerts_match_the_run(export, stalled):
    tracks = parse(export(stalled, "perfetto"))
    loop = tracks["pipeline", "loop"]
    assert (total_ms(loop, "forward"), total_ms(loop, "loader wait")) == (2000, 2800)
    assert total_ms(tracks["pipeline", "GPU"], "forward") == 2000
    assert [total_ms(tracks["pipeline", f"worker {n}"], "job") for n in range(4)] == [250] * 4
    assert total_ms(tracks["pipeline", "phases"], "steady") == 4800
    [alert] = tracks["pipeline", "alerts"]
    assert (alert["ts"], alert["dur"]) == pytest.approx((4.2e6, 2e6), abs=5e4)
    assert max(tracks["pipeline", "throughput tiles/s"]) == pytest.approx(3200)
    assert tracks["pipeline", "throughput tiles/s"][-1] == 0
    assert tracks["pipeline", "GPU power W"] == [350]
    assert tracks["wsiprof, random weights", "PSI host io %"] == [25]
    assert tracks["wsiprof, random weights", "memory GiB"] == [2]


def test_a_run_with_no_gpu_has_no_gpu_track_and_its_last_wait_shows(export):
    tracks = parse(export(Script(gpu=False).batches(30).hang(2), "perfetto"))
    assert not [name for _, name in tracks if "GPU" in name]
    assert total_ms(tracks["pipeline", "loop"], "loader wait") == 2000


def test_slices_that_cross_get_a_further_row(export):
    script = Script()
    for start in (0, 5, 10):
        script.idle(0.01).add(ev.StageTimed, name="save", start=(2990 + start) * MS)
    tracks = parse(export(script, "perfetto"))
    assert [len(tracks["pipeline", f"stage: save{row}"]) for row in ("", " (2)", " (3)")] == [1] * 3


def test_each_lane_is_a_process(export, two_lanes):
    tracks = parse(export(two_lanes, "perfetto"))
    assert [total_ms(tracks[f"lane {n}", "loop"], "forward") for n in (0, 1)] == [4000, 1000]
    assert [process for process, name in tracks if name == "alerts"] == ["lane 1"]


def test_a_real_gpu_session_keeps_every_copy(export, tmp_path):
    text = gzip.decompress((SESSIONS / "h100-shared.json.gz").read_bytes())
    (tmp_path / "real.json").write_bytes(text)
    tracks = parse(export(tmp_path / "real.json", "perfetto"))
    assert len(tracks["pipeline", "GPU copies"]) == text.count(b'"copy_start"') > 0

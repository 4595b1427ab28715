import json
import subprocess
import sys
from pathlib import Path

import pytest

import wsiprof
from wsiprof.errors import InputError

from scripted import Script


def test_the_table_names_the_stage_and_every_difference(session, compare_files):
    other = session("[b]:x:.json", 20, workers=2, on={"libraries": {"torch": "9"}, "host": "\x1b"})
    code, printed = compare_files(session("a.json"), other, session("c.json", fingerprint="g"))
    lines = [" ".join(line.split()) for line in printed.out.splitlines()]
    assert code == 0
    assert lines[2].startswith("[b]:x:.json 1,600 0.50x") and lines[2].endswith("slower")
    assert lines[3].endswith("no clear difference *")
    assert {
        "Explained by loader wait: 0 → 312 µs a tile (+312; all stages +312)",
        "Settings workers: 4 → 2",
        "Machine host: elsewhere → ?",
        "Libraries torch: n/a → 9",
        "Different work slide",
    } <= set(lines)
    assert max(map(len, printed.out.splitlines())) <= 80


def test_json_agrees_with_the_report_and_marks_other_work(session, document):
    found = document(session("a.json", 20), session("b.json", coords_sha256="other"))
    [comparison] = found["comparisons"]
    rate = wsiprof.load("a.json").summary["tiles_per_second"]
    assert found["entries"][0]["tiles_per_second"] == rate
    assert comparison["low"] < comparison["speedup"] == pytest.approx(2)
    assert (comparison["finding"], comparison["stage"]) == ("faster", "loader_wait")
    assert comparison["change_us_per_tile"]["write"] is None
    assert comparison["differences"] == [
        {"group": "coordinates", "name": "coords_sha256", "baseline": "c", "value": "other"}
        | {"changes_work": True}
    ]


def test_bench_models_are_compared_like_with_like(bench_result, document):
    found = document(
        bench_result("a.json", small=4000, large=100, none=9000),
        bench_result("b.json", none=18000, large=100, small=2000),
    )
    assert [(c["entry"], c["baseline"], c["speedup"]) for c in found["comparisons"]] == [
        (3, 2, 2),
        (4, 1, 1),
        (5, 0, 0.5),
    ]
    assert not any(c["differences"] for c in found["comparisons"])


def test_a_session_and_a_bench_result_mix(session, bench_result, document):
    [found] = document(session("a.json"), bench_result("b.json", resnet50=3200))["comparisons"]
    assert (found["finding"], found["different_work"]) == ("no clear difference", False)
    assert "kind" in [difference["name"] for difference in found["differences"]]


def test_the_gate_fails_only_when_the_whole_interval_is_past_it(session, compare_files):
    pair = session("a.json"), session("b.json", forward_ms=24)
    assert compare_files(*pair, gate=10)[0] == 1
    code, printed = compare_files(*pair, gate=19)
    assert code == 0 and "may yet be up to 24" in printed.err
    assert compare_files(*reversed(pair), gate=0)[0] == 0


def test_a_gate_that_passes_says_what_it_left_open(bench_result, compare_files):
    pair = bench_result("a.json", one=100, two=100), bench_result("b.json", three=200)
    code, printed = compare_files(*pair, gate=5)
    assert code == 0
    assert "b.json did different work; nothing was compared with a.json: two" in printed.err


def test_the_gate_refuses_what_it_cannot_judge(session, bench_result, compare_files):
    good = session("good.json")
    session("repeats/0.json")
    unsound = {
        session("failed.json", status="failed"): "failed",
        session("stopped.json", 50, status="interrupted"): "was interrupted",
        session("short.json", batches=3): "too short",
        session("repeats/1.json", batches=0).parent: "1.json, which is too short",
        bench_result("once.json", passes=1, resnet50=3200): "too short",
        bench_result("empty.json", status="failed"): "failed",
    }
    for path, reason in unsound.items():
        code, printed = compare_files(good, path)
        assert code == 0 and reason in printed.out
        for pair in ((good, path), (path, good)):
            with pytest.raises(InputError, match=f"cannot judge.*{reason}"):
                compare_files(*pair, gate=5)


def test_a_run_killed_before_it_began_shows_as_unmeasured(session, document):
    script = Script()
    script.events.clear()
    found = document(session("a.json"), script.save(Path("killed.json")))
    assert found["entries"][1]["tiles_per_second"] is None
    assert found["comparisons"][0]["finding"] == "cannot judge"


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        (["a.json"], {}, "two or more"),
        (["a.json", "missing.json"], {}, "cannot open"),
        (["a.json", "junk.txt"], {}, "junk.txt"),
        (["a.json", "empty"], {}, "holds no .json"),
        (["a.json", "mixed"], {}, "differ in workers"),
        (["a.json"] * 2, {"gate": float("nan")}, "from 0 up"),
        (["a.json"] * 2, {"tui": True, "as_json": True}, "only one"),
        (["a.json"] * 2, {"tui": True}, "needs a terminal"),
    ],
)
def test_bad_input_gets_one_line(session, compare_files, paths, options, message):
    session("a.json"), session("mixed/0.json"), session("mixed/1.json", workers=1)
    Path("empty").mkdir()
    Path("junk.txt").write_text("{}")
    with pytest.raises(InputError, match=message) as error:
        compare_files(*paths, **options)
    assert "\n" not in str(error.value)


def test_the_command_gates_without_the_heavy_libraries(session):
    command = [sys.executable, "-X", "importtime", "-m", "wsiprof", "compare"]
    arguments = [session("a.json"), session("b.json", 20), "--json", "--fail-if-slower", "5"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["gate"]["outcome"]) == (1, "failed")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "h5py", "textual"}

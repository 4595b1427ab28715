"""Sessions as other tools save them, and files past the reader's limits."""

import json
import re
import resource
import shutil
import subprocess
import sys
from functools import cache

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import wsiprof
from wsiprof.bench.result_file import is_bench, load_bench
from wsiprof.store import json_text

from rolled import rolled_up
from scripted import Script
from support import ROOT

SCRIPT = Script().batches(250).hang(2).batches(250).end()
HEAD, EVENTS = SCRIPT.journal().split(b"\n", 1)


def jq(*flags):
    def run(text):
        if not shutil.which("jq"):
            pytest.skip("needs jq")
        return subprocess.check_output(["jq", *flags, "."], input=text)

    return run


def windows(encoding):
    return lambda text: ("\ufeff" + text.decode().replace("\n", "\r\n")).encode(encoding)


RESAVES = {
    "jq": jq(),
    "jq compact": jq("-c"),
    "jq sorted, with tabs": jq("-S", "--tab"),
    "jq compact and sorted": jq("-cS"),
    "an editor": lambda text: text.replace(b"}\n", b"} \n \n", 1).rstrip(),
    "Notepad": windows("utf-8"),
    "PowerShell": windows("utf-16-le"),
    "big-endian UTF-16": windows("utf-16-be"),
    "jq in PowerShell": lambda text: windows("utf-16-le")(jq()(text)),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    return SCRIPT.save(folder / "journal.json"), rolled_up(SCRIPT, folder / "rolled.json")


@cache
def original_contents(path):
    return contents(path)


def contents(path):
    session = wsiprof.load(path)
    return list(session.events()), session.summary


@pytest.mark.parametrize("tool", RESAVES)
def test_journals_sessions_and_bench_results_survive_other_tools(tmp_path, originals, tool):
    copy = tmp_path / "copy.json"
    for path in originals:
        copy.write_bytes(RESAVES[tool](path.read_bytes()))
        assert contents(copy) == original_contents(path)
    bench = ROOT / "tests" / "sessions" / "bench-1.json"
    copy.write_bytes(RESAVES[tool](bench.read_bytes()))
    assert is_bench(copy)
    assert load_bench(copy) == load_bench(bench)


@given(share=st.floats(0, 1))
@example(share=0.999)
@example(share=1)
def test_any_prefix_of_a_rolled_up_session_opens_once_its_head_is_whole(originals, share):
    whole = originals[1].read_bytes()
    head = whole.index(b'"events":[') + len(b'"events":[')
    path = originals[1].with_name("prefix.json")
    path.write_bytes(prefix := whole[: head + round(share * (len(whole) - head))])
    summary = wsiprof.load(path).summary
    lines = prefix[head:].splitlines()
    has_end = any(re.fullmatch(rb'\{"kind":"end",.*\}', line) for line in lines)
    assert summary["status"] == ("complete" if has_end else "interrupted")
    assert any("cut short" in notice for notice in summary["notices"]) != has_end
    assert summary["tiles"] == 500 * 64 if has_end else summary["tiles"] <= 500 * 64


def test_a_head_with_fifty_thousand_slides_opens(tmp_path, originals):
    lines = originals[1].read_bytes().split(b"\n")
    run = json.loads(lines[1].removeprefix(b'"run":').removesuffix(b","))
    slide = json.dumps(run["slides"][0] | {"path": "/long" * 80}).encode()
    run["slides"] = "SLIDES"
    many = b"[%b]" % b",".join([slide] * 50_000)
    lines[1] = b'"run":%b,' % json.dumps(run).encode().replace(b'"SLIDES"', many)
    assert len(lines[1]) > 50e6
    (tmp_path / "s.json").write_bytes(b"\n".join(lines))
    assert len(wsiprof.load(tmp_path / "s.json").typed_run.slides) == 50_000


def with_setting(value):
    return HEAD.replace(b'"settings":{', b'"settings":{"odd":%b,' % value) + b"\n"


def test_nesting_is_limited_but_not_brackets_in_text(tmp_path):
    (path := tmp_path / "s.json").write_bytes(with_setting(b'"\\\\\\"%b"' % (b"[{" * 500)))
    assert wsiprof.load(path).run["settings"]["odd"] == '\\"' + "[{" * 500
    path.write_bytes(with_setting(b"[" * 61 + b"]" * 61))
    assert wsiprof.load(path).run
    path.write_bytes(with_setting(b"[" * 62 + b"]" * 62))
    with pytest.raises(wsiprof.InputError, match="nested over 64 deep"):
        wsiprof.load(path)


def test_files_past_the_limits_cost_little_memory(tmp_path):
    with (tmp_path / "endless.json").open("wb") as file:
        file.write(b'{"format":"')
        file.truncate(8 << 30)
    (tmp_path / "many.json").write_bytes(with_setting(b"[%b0]" % (b"[]," * 11_000_000)))
    with (tmp_path / "hole.json").open("wb") as file:
        file.write(HEAD + b"\n")
        file.seek(json_text.MAX_LINE_BYTES + (1 << 20))
        file.write(b"\n" + EVENTS)
    program = """
import sys, wsiprof
for name in sys.argv[1:]:
    try:
        summary = wsiprof.load(name).summary
        print(summary["status"], summary["notices"])
    except wsiprof.InputError as error:
        print(error)
"""
    endless, many, hole = subprocess.check_output(
        [sys.executable, "-c", program, "endless.json", "many.json", "hole.json"],
        env={"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (700 << 20,) * 2),
        text=True,
    ).splitlines()
    assert "over 512 MiB" in endless
    assert "over 10,000,000 values" in many
    assert hole.startswith("complete ['1 damaged line")


@pytest.mark.parametrize(
    "event",
    [
        b'{"kind":"tiles_failed","t":1,"slide":0,"coords":[],"message":""}',
        b'{"kind":"waiting","t":1,"start":1%b}' % (b"0" * 400),
        b'{"kind":"loader_ended","t":%d}' % 2**62,
    ],
    ids=["no tiles", "a huge number", "centuries on"],
)
def test_an_impossible_event_is_skipped_as_damage(tmp_path, originals, event):
    (tmp_path / "s.json").write_bytes(b"\n".join([HEAD, event, EVENTS]))
    summary = wsiprof.load(tmp_path / "s.json").summary
    assert "1 damaged line" in summary["notices"][0]
    assert summary | {"notices": []} == wsiprof.load(originals[0]).summary

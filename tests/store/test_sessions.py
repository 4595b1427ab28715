import json
import os

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wsiprof
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.sessions.follower import Follower
from wsiprof.store.journal import Journal

from scripted import Script
from support import ROOT

SCRIPT = Script().batches(30).hang(2).batches(30).end()
EXPECTED = json.loads(msgspec.json.encode(summarise(SCRIPT.timeline())))


def finish(journal, summary=EXPECTED, rules=RULES_VERSION):
    journal.flush()
    journal.finish(SCRIPT.timeline().run, rules, summary)
    journal.close()
    return journal.path


def document(path, **options):
    journal = Journal(path, SCRIPT.run, force=False)
    for event in SCRIPT.events:
        journal.append(event)
    return finish(journal, **options)


def test_a_finished_session_is_plain_json_with_an_event_a_line(tmp_path):
    text = document(tmp_path / "s.json").read_text()
    assert list(json.loads(text)) == ["format", "version", "run", "rules", "summary", "events"]
    assert len(text.splitlines()) == len(SCRIPT.events) + 5
    assert list(wsiprof.load(tmp_path / "s.json").events()) == SCRIPT.events


def test_following_live_across_the_final_swap_equals_replay(tmp_path):
    journal = Journal(tmp_path / "s.json", SCRIPT.run, force=False)
    follower = Follower(journal.path)
    for number, event in enumerate(SCRIPT.events):
        journal.append(event)
        if number % 50 == 0:
            journal.flush()
            assert follower.catch_up().status == "running"
    finish(journal)
    assert follower.catch_up().revision == len(SCRIPT.events)
    assert summarise(follower.timeline) == summarise(Follower(journal.path).catch_up())


def test_the_cached_summary_is_used_only_under_the_same_rules(tmp_path):
    stale = {**EXPECTED, "tiles": -1}
    assert wsiprof.load(document(tmp_path / "a.json", summary=stale)).summary == stale
    assert wsiprof.load(document(tmp_path / "b.json", summary=stale, rules=0)).summary == EXPECTED


@given(cut=st.integers(0, len(SCRIPT.journal()) - 2))
def test_any_prefix_of_a_journal_opens_or_is_refused_cleanly(tmp_path_factory, cut):
    path = tmp_path_factory.getbasetemp() / "prefix.json"
    path.write_bytes(prefix := SCRIPT.journal()[:cut])
    os.utime(path, (0, 0))
    if b"\n" not in SCRIPT.journal()[: cut + 1]:
        with pytest.raises(wsiprof.InputError):
            wsiprof.load(path)
        return
    summary = wsiprof.load(path).summary
    whole_lines = prefix[: prefix.rfind(b"\n") + 1]
    assert summary["status"] == "interrupted"
    assert summary["timed_batches"] == whole_lines.count(b'"kind":"batch"')


def test_a_journal_from_another_machine_is_running_while_it_changes(tmp_path):
    path = Script().batches(5).save(tmp_path / "s.json")
    assert wsiprof.load(path).summary["status"] == "running"
    os.utime(path, (0, 0))
    assert wsiprof.load(path).summary["status"] == "interrupted"


def test_unknown_kinds_are_skipped_and_damage_is_reported(tmp_path):
    head, rest = SCRIPT.journal().split(b"\n", 1)
    (tmp_path / "new.json").write_bytes(b"\n".join([head, b'{"kind":"roll_up","n":1}', rest]))
    assert wsiprof.load(tmp_path / "new.json").summary == EXPECTED
    (tmp_path / "bad.json").write_bytes(b"\n".join([head, b'{"kind":"batch"}', b"\xff{", rest]))
    summary = wsiprof.load(tmp_path / "bad.json").summary
    assert summary["tiles"] == EXPECTED["tiles"]
    assert "2 damaged lines" in summary["notices"][0]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: json.dumps(json.loads(text), indent=2).encode(),
        lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    ],
    ids=["indented", "one sorted line", "BOM and CRLF"],
)
def test_a_session_saved_by_another_tool_opens_whole(tmp_path, resave):
    path = document(tmp_path / "s.json", rules=0)
    path.write_bytes(resave(path.read_bytes()))
    assert wsiprof.load(path).summary == EXPECTED


def test_a_document_that_was_cut_short_reports_what_is_left(tmp_path):
    path = document(tmp_path / "s.json")
    path.write_bytes(path.read_bytes()[:-5000])
    summary = wsiprof.load(path).summary
    assert summary["status"] == "interrupted"
    assert 0 < summary["tiles"] < EXPECTED["tiles"]
    assert "cut short" in summary["notices"][0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"name": "other"}', "not a wsiprof session"),
        (b"II*\0\xff\xfe", "not a JSON object"),
        (b'{"format":"wsiprof-session","version":2}', "upgrade wsiprof"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "s.json").write_bytes(content)
    with pytest.raises(wsiprof.InputError, match=message):
        wsiprof.load(tmp_path / "s.json")


def test_a_live_session_cannot_be_replaced_even_by_force(tmp_path):
    first = Journal(tmp_path / "s.json", SCRIPT.run, force=False)
    with pytest.raises(wsiprof.InputError, match="being recorded"):
        Journal(tmp_path / "s.json", SCRIPT.run, force=True)
    first.close()


def test_a_released_session_of_format_1_opens_whole():
    path = ROOT / "tests" / "sessions" / "format-1.json"
    saved, session = json.loads(path.read_text()), wsiprof.load(path)
    assert len(list(session.events())) == len(saved["events"])
    assert session.summary["verdict"]["cause"] == "model"
    for key in saved["summary"].keys() - {"verdict", "phases", "stages", "loop_fractions"}:
        assert session.summary[key] == saved["summary"][key], key
    for key in ("phases", "stages", "loop_fractions"):
        assert saved["summary"][key].items() <= session.summary[key].items()

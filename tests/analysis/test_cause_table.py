"""The table of causes, and sessions whose causes are not in it."""

import json
import re

import wsiprof
from wsiprof.analysis.diagnosis.causes import Cause, title_of
from wsiprof.analysis.report.summary import summarise
from wsiprof.cli.report import run_report
from wsiprof.sessions.follower import Follower

from rolled import SMALL, rolled_up
from scripted import Script
from support import ROOT


def test_each_cause_has_a_key_of_its_own_that_the_manual_explains():
    manual = (ROOT / "docs/verdicts.md").read_text()
    assert [Cause.of(cause.key) for cause in Cause] == list(Cause)
    assert [cause.key for cause in Cause if f"`{cause.key}`" not in manual] == []


def test_a_session_with_a_cause_from_a_later_release_opens(tmp_path, capsys):
    script = Script().batches(100).hang(3).batches(2000).end()
    path = rolled_up(script, tmp_path / "s.json", SMALL)
    path.write_text(re.sub(r'"cause":"[a-z-]+"', '"cause":"solar-flare"', path.read_text()))
    assert wsiprof.load(path).typed_summary.verdict.cause == "solar-flare"
    assert [alert.cause for alert in summarise(Follower(path).catch_up()).alerts] == ["solar-flare"]
    run_report([path], as_json=True)
    assert json.loads(capsys.readouterr().out)["verdict"]["cause"] == "solar-flare"
    assert (Cause.of("solar-flare"), title_of("solar-flare")) == (None, "SOLAR FLARE")

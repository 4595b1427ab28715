import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from wsiprof.bench.result import FORMAT
from wsiprof.cli.export import run_export
from wsiprof.errors import InputError
from wsiprof.store.journal import Journal

from scripted import Script, cohort, rank_of

FORMAT_1 = Path(__file__).parents[1] / "sessions" / "format-1.json"


def test_the_command_writes_a_file_without_torch_or_textual(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "wsiprof", "export", FORMAT_1]
    done = subprocess.run([*command, "--format", "html", "--out", "a.html"], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b""), done.stderr
    imported = {line.split(b"|")[-1].strip() for line in done.stderr.splitlines()}
    assert b"jinja2" in imported and not imported & {b"torch", b"textual"}
    assert "Verdict" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("redact", [False, True])
@pytest.mark.parametrize("state", ["format 1", "header only", "no batch", "killed", "failed"])
def test_a_session_in_any_state_exports(export, state, redact):
    session, status, batches = {
        "format 1": (FORMAT_1, "complete", FORMAT_1.read_text().count('"kind":"batch"')),
        "header only": (Script(), "interrupted", 0),
        "no batch": (Script().end(), "complete", 0),
        "killed": (Script(gpu=False).batches(30).hang(2), "interrupted", 30),
        "failed": (Script().batches(3).end("failed", "out of memory"), "failed", 3),
    }[state]
    if isinstance(session, Script):
        session.on(host=os.uname().nodename)  # Elsewhere, a fresh journal counts as running.
    if state == "header only":
        session.events.clear()
    assert f">{status}</span>" in export(session, "html", redact)
    assert len(export(session, "csv", redact).splitlines()) == 1 + batches
    trace = json.loads(export(session, "perfetto", redact))["traceEvents"]
    assert sum(record["name"] == "batch" for record in trace) == batches


def test_a_running_session_is_exported_as_far_as_it_has_got(export, tmp_path, capsys):
    script = Script().batches(20)
    journal = Journal(tmp_path / "live.json", script.run, False)
    with (tmp_path / "live.json").open("ab") as file:
        file.write(script.journal().partition(b"\n")[2] + b'{"kind":"bat')
    assert ">running</span>" in export(tmp_path / "live.json", "html")
    assert "as far as the run has got" in capsys.readouterr().err
    journal.close()


@pytest.mark.parametrize(
    ("session", "out", "force", "reason"),
    [
        ("s.json", "old.csv", False, "pass --force"),
        ("s.json", "s.json", True, "the session itself"),
        ("s.json", "link", True, "the session itself"),
        ("s.json", "scan", True, "one of the session's slides"),
        ("s.json", "other.SVS", True, "named like a slide"),
        ("s.json", ".", True, "not a regular file"),
        ("s.json", "missing/a.csv", False, "cannot write"),
        ("bench.json", "a.csv", False, "is a bench result"),
        ("old.csv", "a.csv", False, "not a wsiprof session"),
    ],
)
def test_refusals_are_one_line_and_change_nothing(tmp_path, session, out, force, reason):
    script = Script().batches(3).end()
    script.run = replace(script.run, slide_paths=[str(tmp_path / "scan")])
    (tmp_path / "link").symlink_to(script.save(tmp_path / "s.json"))
    for name in ("old.csv", "scan", "other.SVS", "bench.json"):
        (tmp_path / name).write_text(json.dumps({"format": FORMAT}) if "bench" in name else name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=reason) as refusal:
        run_export(Path(session), "csv", Path(out), redact=True, force=force)
    assert "\n" not in str(refusal.value)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_it_replaces_no_slide_list_and_hides_no_job(tmp_path):
    (listed := tmp_path / "list.csv").write_text("wsi")
    script = rank_of(cohort([0]).end(), 0, 2)
    script.run = replace(script.run, settings={"manifest": "list.csv"})
    session = script.save(tmp_path / "job.rank0.json")
    for out, words in ((listed, "inputs"), (Path("job.json"), "would hide")):
        with pytest.raises(InputError, match=words):
            run_export(session, "csv", out, redact=False, force=True)
    assert listed.read_text() == "wsi"

"""Output in a locale that lacks our characters, and to a reader who has left."""

import json
import os
import subprocess

import pytest

from scripted import Script
from support import WSIPROF

C_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture(autouse=True)
def _sessions(tmp_path):
    for name, forward_ms in (("fast.json", 20), ("slow.json", 40)):
        Script(name="é病.svs", forward_ms=forward_ms).batches(600).end().save(tmp_path / name)


def output(environment, *arguments):
    return subprocess.check_output([*WSIPROF, *arguments], env=os.environ | environment)


@pytest.mark.parametrize(
    ("environment", "name", "unit"),
    [
        (C_LOCALE, rb"\xe9\u75c5.svs", b" um/px"),
        ({"PYTHONIOENCODING": "latin-1"}, b"\xe9\\u75c5.svs", b" \xb5m/px"),
    ],
)
def test_a_report_is_spelled_with_what_the_locale_has(environment, name, unit):
    text = output(environment, "report", "fast.json")
    assert name in text and unit in text


def test_arrows_json_and_help_survive_ascii():
    ascii_only = {"PYTHONIOENCODING": "ascii"}
    assert b" -> " in output(ascii_only, "compare", "fast.json", "slow.json")
    summary = json.loads(output(ascii_only, "report", "fast.json", "--json"))
    assert "é病" in str(summary)
    assert b"--slide" in output(C_LOCALE, "record", "--help")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["report", "fast.json"], 0),
        (["compare", "fast.json", "slow.json", "--json", "--fail-if-slower", "5"], 1),
        (["report", "missing.json"], 2),
    ],
)
def test_a_reader_who_has_left_does_not_change_the_exit_code(arguments, code):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        assert subprocess.run([*WSIPROF, *arguments], stdout=pipe, stderr=pipe).returncode == code

"""`--help` on a terminal of 80 columns, and the options that bench and tune leave out of it."""

import re
import sys
from dataclasses import fields

import pytest

from wsiprof import InputError
from wsiprof.cli.commands import dispatch
from wsiprof.settings import Settings, flag_of

VERBS = [
    *("demo", "tui", "record", "run", "attach", "replay", "report"),
    *("compare", "export", "bench", "tune", "models", "doctor"),
]
RUN_FLAGS = {flag_of(field.name) for field in fields(Settings)}
NOT_FOR_TRIALS = {
    *("--like", "--check-against", "--also-model"),
    "--manifest",
    "--share",
    "--sample",
    "--resume",
    "--duration",
    "--loop",
}
NOT_FOR_TRIALS |= {"--stacks", "--kernel-trace", "--keep-detail"}


@pytest.fixture
def command(monkeypatch):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["wsiprof", *words])
        return dispatch()

    return run


@pytest.fixture
def topics(command, monkeypatch, capsys):
    """The first line of each entry of a verb's help, by heading and by name."""

    def read(*verb):
        monkeypatch.setenv("COLUMNS", "80")
        assert command(*verb, "--help") == 0
        text = capsys.readouterr().out
        assert max(map(len, text.splitlines())) <= 80
        assert "…" not in text
        panels = re.findall(r"╭─ (.+?) ─+╮\n(.*?)╰", text, re.S)
        entry = re.compile(r"^│ (?:\*  |   (?=-))?(\S+) (.*?) *│$", re.M)
        return {heading: dict(entry.findall(body)) for heading, body in panels}

    return read


def flags(topics):
    return {name for entries in topics.values() for name in entries}


def test_the_verbs_are_listed_by_topic(topics):
    listed = topics()
    assert list(listed["Run and profile"]) == ["demo", "tui", "record", "run", "attach"]
    assert flags(listed) == {*VERBS, "--help", "--version"}


@pytest.mark.parametrize("verb", VERBS)
def test_each_option_is_explained_under_a_short_topic(topics, verb):
    listed = topics(verb)
    assert listed
    assert not listed.keys() & {"Parameters", "Arguments"}
    for heading, entries in listed.items():
        assert 1 <= len(entries) <= 8, heading
        for name, text in entries.items():
            assert re.search(r"[a-z]", text.partition("[")[0]), f"{name} has no help"


def test_record_shows_every_setting(topics):
    listed = topics("record")
    assert flags(listed) == {*RUN_FLAGS, "--out"}
    assert list(listed["Which slides"]) == ["--slide", "--manifest", "--share"]


def test_bench_and_tune_show_only_what_applies_to_them(topics):
    applies = RUN_FLAGS - NOT_FOR_TRIALS
    assert flags(topics("bench")) == applies | {"--repeat", "--warmup", "--note", "--out"}
    applies -= {"--cache-policy", "--embeddings", "--force"}
    assert flags(topics("tune")) == applies | {"--budget", "--allow"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench --duration 3", "--duration does not apply to bench"),
        ("bench --kernel-trace", "--kernel-trace does not apply to bench"),
        ("bench --manifest list.csv", "bench times one slide .* cannot take --manifest"),
        ("tune --cache-policy drop", "--cache-policy does not apply to tune"),
        ("tune --sample 2", "tune times one slide .* cannot take --sample"),
    ],
)
def test_an_option_that_is_left_out_is_refused_with_its_reason(command, words, message):
    with pytest.raises(InputError, match=message):
        command(*words.split(), "--slide", "a.svs")

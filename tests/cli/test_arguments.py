"""Several slides after one flag, and a repeated --model."""

import sys
from pathlib import Path

import pytest

from wsiprof import InputError
from wsiprof.cli.commands import dispatch
from wsiprof.settings import Settings

WORK = {
    "record": "record.run_headless",
    "tui": "tui.run_and_watch",
    "tune": "tune.run_tune",
    "bench": "bench.run_bench",
    "demo": "demo.run_demo",
    "doctor": "doctor.run_doctor",
    "run": "run.run_command",
}


@pytest.fixture
def parsed(monkeypatch):
    """What a command line hands to its verb's work."""

    def parse(verb, *words):
        given = []
        monkeypatch.setattr(
            f"wsiprof.cli.{WORK[verb]}", lambda first, *_, **__: given.append(first)
        )
        monkeypatch.setattr(sys, "argv", ["wsiprof", verb, *words])
        dispatch()
        return given[0].settings if verb == "bench" else given[0]

    return parse


@pytest.mark.parametrize("verb", ["record", "tui", "tune", "bench"])
def test_slides_follow_one_flag_or_several(parsed, verb):
    words = "--slide", "a", "[b]", "--force", "--workers", "2", "--slide=c d", "e", "--slide", "f"
    settings = parsed(verb, *words)
    assert settings.slide == ("a", "[b]", "c d", "e", "f")
    assert (settings.force, settings.workers) == (True, 2)


def test_a_whole_cohort_fits_after_one_flag(parsed):
    slides = tuple(f"gdc/{number}/slide.svs" for number in range(30_000))
    assert parsed("record", "--slide", *slides).slide == slides
    assert parsed("doctor", "--slide", *slides) == Path(slides[0])


def test_other_words_are_not_taken_for_slides(parsed):
    assert parsed("run", "--", "x", "--slide", "a", "b") == ("x", "--slide", "a", "b")
    with pytest.raises(InputError, match="b follows no flag"):
        parsed("record", "--slide", "a", "--workers", "2", "b")
    with pytest.raises(InputError, match="--slide requires an argument"):
        parsed("bench", "--slide", "--force")


@pytest.mark.parametrize("verb", ["record", "tui", "tune", "demo"])
def test_the_last_model_counts_and_says_so(parsed, capsys, verb):
    assert parsed(verb, "--model", "uni", "--model=lunit").model == "lunit"
    assert "lunit is run and not uni" in capsys.readouterr().err
    parsed(verb, "--model", "uni", "--model", "uni")
    assert capsys.readouterr().err == ""


def test_bench_and_a_watched_command_may_name_several_models(parsed, capsys):
    parsed("bench", "--model", "uni", "--model", "lunit")
    parsed("run", "--", "x", "--model", "uni", "--model", "lunit")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("verb", ["record", "tui", "tune", "bench"])
def test_a_verb_gets_plain_settings_with_or_without_flags(parsed, verb):
    assert parsed(verb) == Settings()
    given = parsed(verb, "--share", "off", "--keep-detail", "--workers", "1", "--workers", "2")
    assert given == Settings(share="off", keep_detail=True, workers=2)

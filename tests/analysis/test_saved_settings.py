"""A run's saved settings, read through their type."""

import msgspec
import pytest

from wsiprof.events.facts import Run
from wsiprof.export.redaction import RedactedTimeline

from scripted import describe_run


def saved(**settings):
    return msgspec.structs.replace(describe_run(), settings=settings).typed_settings


def test_what_an_old_session_lacks_has_its_default_and_what_a_later_one_adds_is_passed_over():
    settings = saved(duration=3, from_the_future=[1])
    assert (settings.duration, settings.supertile, settings.compile) == (3, 1, False)


def test_a_watched_command_has_its_own_keys_and_names_no_model():
    settings = saved(command=["python", "a.py"], logged=True)
    assert (settings.command, settings.logged, settings.model) == (("python", "a.py"), True, "")


@pytest.mark.parametrize(
    ("name", "odd", "read"),
    [("loop", "yes", True), ("embeddings", 7, "7"), ("reader", "new", "auto"), ("mpp", [], None)],
)
def test_an_odd_value_costs_no_other(name, odd, read):
    settings = saved(workers=3, **{name: odd})
    assert (getattr(settings, name), settings.workers) == (read, 3)


def test_a_redacted_run_still_shows_which_options_were_given():
    settings = RedactedTimeline(describe_run(embeddings="out", supertile=4)).head.typed_settings
    assert (settings.embeddings, settings.supertile, settings.stage) == ("redacted", 4, None)


def test_reading_them_changes_nothing_that_is_saved_or_copied():
    run = describe_run(workers=2)
    before = msgspec.json.encode(run)
    assert run.typed_settings.workers == 2
    assert msgspec.json.encode(run) == before
    assert msgspec.json.decode(before, type=Run).typed_settings == run.typed_settings
    assert msgspec.structs.replace(run, settings={"workers": 5}).typed_settings.workers == 5

import pytest
from msgspec.structs import replace

from wsiprof import events as ev
from wsiprof.cli.export import run_export
from wsiprof.units import MS

from scripted import Script


@pytest.fixture
def export(tmp_path):
    """Gives the text of a script's or a file's export."""

    def run(session, format, redact=False):
        if isinstance(session, Script):
            session = session.save(tmp_path / "session.json")
        out = tmp_path / f"out.{format}"
        assert run_export(session, format, out, redact=redact, force=True) == 0
        return out.read_bytes().decode()

    return run


@pytest.fixture
def stalled():
    return Script().batches(60).hang(2).batches(40, wait_ms=20).end()


@pytest.fixture
def two_lanes():
    """A watched run whose second lane is the slower, and stalls."""
    script, slower = Script().batches(200), Script("b.svs").batches(30, 20).hang(2).batches(20, 20)
    script.run = replace(script.run, watched=True, settings={"command": ["python", "a.py"]})
    for event in slower.events:
        if not isinstance(event, ev.SystemSample):
            slide = {"slide": 1} if hasattr(event, "slide") else {}
            script.events.append(replace(event, lane=1, **slide))
    script.events = [
        replace(event, map=None) if isinstance(event, ev.SlideOpened) else event
        for event in sorted(script.events, key=lambda event: event.t)
    ]
    script.add(ev.TilesRead, slide=0, cells=[0, 1, 500])
    return script.add(ev.StageTimed, name="save", start=script.t - 5 * MS).end()

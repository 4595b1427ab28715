"""Things that a run has to say, besides alerts."""

from wsiprof import events as ev
from wsiprof.events.facts import Engine
from wsiprof.units import plural


def describe(event: ev.Event) -> str | None:
    """One line for an event that the user should hear about."""
    match event:
        case ev.Notice() | ev.SlideFailed():
            return event.message
        case ev.TilesFailed():
            x, y = event.coords[0]
            return f"{plural(len(event.coords), 'tile')} from {x},{y} failed: {event.message}"
        case ev.Dropped():
            return f"{plural(event.count, 'event')} dropped while the recorder was not reading"
    return None


def labels(engine: Engine | None, synthetic: bool) -> list[str]:
    """What every output must say about a run that is not the real thing."""
    random = engine is not None and engine.weights is not None and engine.weights.kind == "random"
    return ["synthetic slide"] * synthetic + ["random weights"] * random

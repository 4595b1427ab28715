"""The loops of a watched command, which are told apart by their models, and each model's totals."""

from msgspec.structs import replace

from wsiprof import events as ev
from wsiprof.record.script import messages as m
from wsiprof.units import SECOND

#: A model's name and its number of parameters. Every loop with no weights has the kind None.
Kind = tuple[str, int | None] | None
NAMED_STAGE = "a named stage"
_MAX_LOOPS = 16
_MAX_MODELS = 64


def kind_of(model: m.Model | None) -> Kind:
    """With no model, the pass was marked by `wsiprof.stage`."""
    if model is None:
        return NAMED_STAGE, None
    return (model.name, model.parameters) if model.weighted else None


class LoopNumbers:
    """They are shared by all the lanes, and count up in the order in which the loops begin."""

    def __init__(self) -> None:
        self._kinds: list[Kind] = []
        self._by_site: dict[int, int] = {}

    def of_kind(self, kind: Kind, site: int | None = None) -> int:
        """`site` is where its loader was started."""
        if kind not in self._kinds and len(self._kinds) < _MAX_LOOPS:
            self._kinds.append(kind)
        number = self._kinds.index(kind) if kind in self._kinds else _MAX_LOOPS - 1
        if site is not None:
            self._by_site[site] = number
        return number

    def without_waiting(self, site: int) -> int | None:
        """The loop that a loader belongs to, if its model need not be seen to tell."""
        if not self._kinds:
            return self.of_kind(None, site)
        number = self._by_site.get(site)
        return number if number is not None and self._kinds[number] is None else None

    def best_guess(self, site: int) -> int:
        return self._by_site[site] if site in self._by_site else self.of_kind(None, site)

    def learn_kind(self, number: int, kind: Kind) -> None:
        """A loop that began with no model may turn out to have one."""
        if self._kinds[number] is None and kind not in self._kinds:
            self._kinds[number] = kind


class ModelTally:
    """One lane's. A total is sent at once, and then once a second while it changes."""

    def __init__(self, lane: int, emit: ev.Emit) -> None:
        self._lane, self._emit = lane, emit
        self._totals: dict[tuple[object, ...], ev.ModelTotals] = {}
        self._changed: set[tuple[object, ...]] = set()
        self._sent_at = 0

    def add(self, loop: int, model: m.Model | None, done: m.Pass) -> None:
        name, parameters, twin = (
            (model.name, model.parameters, model.twin) if model else (NAMED_STAGE, None, 0)
        )
        key, spent = (loop, name, parameters, twin), done.t - done.start
        tiles = done.images or done.tiles
        if old := self._totals.get(key):
            sums = {"tiles": old.tiles + tiles, "forward_ns": old.forward_ns + spent}
            self._totals[key] = replace(old, t=done.t, **sums)
            self._changed.add(key)
        elif len(self._totals) < _MAX_MODELS:
            self._totals[key] = ev.ModelTotals(
                t=done.t,
                lane=self._lane,
                loop=loop,
                name=name,
                parameters=parameters,
                twin=twin,
                tiles=tiles,
                forward_ns=spent,
            )
            self._emit(self._totals[key])

    def tick(self, now: int) -> None:
        if now - self._sent_at > SECOND:
            self._sent_at = now
            self.flush()

    def flush(self) -> None:
        while self._changed:
            self._emit(self._totals[self._changed.pop()])

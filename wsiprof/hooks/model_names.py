"""Telling the script's models apart, and telling the recorder of each."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from . import channel
from .loop import LOOP

Facts = dict[str, Any]


class Models:
    """Twins that are alive together get numbers of their own, and a reloaded model its old one."""

    def __init__(self) -> None:
        self._alive: dict[int, tuple[weakref.ref[Any], tuple[str, int | None, int]]] = {}
        self._numbers: dict[tuple[str, int | None, int], int] = {}
        self._told: dict[int, tuple[object, ...]] = {}
        self._described: dict[tuple[int, object], Facts] = {}
        self._facts: dict[int, Facts] = {}
        self._precisions: dict[int, str] = {}
        self._running = 0

    def number(self, model: Any, identify: Callable[[], tuple[str, int | None]]) -> int:
        """`identify` gives its name and its number of parameters, and is called once."""
        known = self._alive.get(id(model))
        if known is None or known[0]() is not model:
            self._alive = {key: each for key, each in self._alive.items() if each[0]() is not None}
            kind, taken = identify(), {key for _, key in self._alive.values()}
            key = next(key for n in itertools.count() if (key := (*kind, n)) not in taken)
            known = self._alive[id(model)] = weakref.ref(model), key
        return self._numbers.setdefault(known[1], len(self._numbers))

    def announce(self, number: int, device: object, describe: Callable[[], Facts]) -> None:
        """Once for each loader, since the recorder tells loops apart by their models."""
        state = os.getpid(), device, LOOP.loaders, LOOP.fed
        self._running = number
        if self._told.get(number) != state:
            self._told[number] = state
            facts = self._described.get((number, device)) or describe()
            if LOOP.fed:  # A warm-up may run at another size or precision.
                self._described[number, device] = facts
            self._facts[number] = facts
            self._send(number)

    def set_precision(self, precision: str) -> None:
        """`--apply` has changed that of the model that is running."""
        if self._precisions.get(self._running) != precision:
            self._precisions[self._running] = precision
            self._send(self._running)

    def _send(self, number: int) -> None:
        thread, facts = threading.current_thread(), self._facts[number]
        name, parameters, twin = next(key for key, n in self._numbers.items() if n == number)
        channel.send(
            "model",
            t=channel.now(),
            number=number,
            name=name,
            parameters=parameters,
            twin=twin,
            fed=LOOP.fed,
            thread=(thread.native_id, thread.name),
            **facts | {"precision": self._precisions.get(number, facts["precision"])},
        )


MODELS = Models()

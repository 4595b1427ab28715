"""What the user asked to have changed, and telling the recorder what became of it."""

from __future__ import annotations

import os

from .. import channel
from ..guard import Hook

_ASKED = dict(word.split("=") for word in os.environ.get(channel.APPLY_VARIABLE, "").split())
_told: set[tuple[object, ...]] = set()

SAFE = "safe" in _ASKED
#: What the job's cgroup allows.
CORES, MEMORY = int(_ASKED.get("cores", 1)), int(_ASKED.get("memory", 0))


def asked(setting: str) -> str | None:
    return _ASKED.get(setting)


def applied(setting: str, value: object, note: str | None = None, **figures: float) -> None:
    _tell(setting, str(value).lower() if isinstance(value, bool) else str(value), note, **figures)


def declined(setting: str, reason: str, for_results: bool = False) -> None:
    _tell(setting, None, reason, for_results=for_results)


def _tell(setting: str, value: str | None, note: str | None, **figures: float) -> None:
    if (news := (setting, value, note, *figures.values())) not in _told:
        _told.add(news)
        channel.send("changed", t=channel.now(), setting=setting, value=value, note=note, **figures)


class Change(Hook):
    """A hook that changes some settings, which count as declined once it has failed."""

    def __init__(self, *settings: str) -> None:
        super().__init__(" and ".join(settings))
        self._settings = settings

    def report_failure(self, reason: str) -> None:
        for setting in self._settings:
            if SAFE or asked(setting):
                declined(setting, f"its patch failed and was switched off: {reason}")

"""The settings that a session saved, read back through their type."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import msgspec

from wsiprof.settings import Settings


@dataclass(frozen=True, kw_only=True)
class SavedSettings(Settings):
    """The engine's settings and a watched command's. One that was not saved has its default.

    They describe a run and may not be fit to start one: --redact, for one, blanks all their text.
    """

    #: Empty where none was saved, as for a watched command.
    model: str = ""
    #: A watched command, and whether its output went to a log beside the session.
    command: tuple[str, ...] = ()
    logged: bool = False
    #: What was given to its --apply.
    apply: tuple[str, ...] = ()
    #: The working folder of a job that was attached to.
    folder: str | None = None


def read_settings(saved: Mapping[str, Any]) -> SavedSettings:
    """Each is read alone, so that one odd value, or a later release's, costs no other."""
    values: dict[str, Any] = {}
    for field in fields(SavedSettings):
        if field.name not in saved:
            continue
        value = saved[field.name]
        try:
            values[field.name] = msgspec.convert(value, field.type)
        except msgspec.ValidationError:
            # An odd value still shows that the option was given.
            if field.type is bool:
                values[field.name] = bool(value)
            elif value and field.type in (str, str | None):
                values[field.name] = str(value)
    return SavedSettings(**values)

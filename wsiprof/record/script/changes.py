"""`--apply`: what can be changed, as the user writes it and as the hooks are told it."""

import re
from collections.abc import Sequence

from wsiprof import events as ev
from wsiprof.errors import InputError
from wsiprof.record.script import messages as m
from wsiprof.system import cgroup
from wsiprof.units import parse_size

_SAFE = "safe"
_NO_LOADER, _NO_SLIDE = "no DataLoader was started", "no tile was read with OpenSlide"
# The form of each setting's value, the same in words, and why the hooks may never have met it.
_SETTINGS = {
    "num_workers": (r"0|[1-9][0-9]{0,2}", "a number under 1000", _NO_LOADER),
    "prefetch_factor": (r"[1-9][0-9]{0,2}", "a number from 1 to 999", _NO_LOADER),
    "pin_memory": (r"true|false", "true or false", _NO_LOADER),
    "openslide_cache": (r"0|[0-9][0-9.]{0,14} ?[a-z]{1,3}", "a size, such as 1GiB", _NO_SLIDE),
    "reader": (r"blocks", "blocks", _NO_SLIDE),
    "autocast": (r"fp16|bf16", "fp16 or bf16", "no torch model was called"),
}
_IN_SAFE = ("num_workers", "pin_memory", "openslide_cache", "reader")
_MOST_REPORTED = 200


def check_changes(words: Sequence[str]) -> list[str]:
    """Each setting once, with its last value. Raises `InputError`."""
    checked = {}
    for word in words:
        setting, _, value = word.partition("=")
        if word != _SAFE:
            if setting not in _SETTINGS:
                known = ", ".join(_SETTINGS)
                raise InputError(f"cannot --apply {word}; give safe, or SETTING=VALUE for {known}")
            form, wanted, _ = _SETTINGS[setting]
            if not re.fullmatch(form, value.lower()):
                raise InputError(f"cannot --apply {word}; after {setting}= give {wanted}")
        checked[setting] = word
    if cache := checked.get("openslide_cache"):
        parse_size(cache.lower().partition("=")[2])
    return list(checked.values())


def for_hooks(words: Sequence[str]) -> str:
    """The changes in plain form, with the limits that they must keep within."""
    values: dict[str, object] = {"cores": cgroup.usable_cores(), "memory": cgroup.usable_memory()}
    for setting, _, value in (word.lower().partition("=") for word in words):
        values[setting] = parse_size(value) if setting == "openslide_cache" else value
    return " ".join(f"{name}={value}" for name, value in values.items())


class Changes:
    """What the hooks did about them. Every worker says the same, and is heard once."""

    def __init__(self, words: Sequence[str]) -> None:
        asked = [word.partition("=")[0] for word in words]
        self._unheard = [s for s in _SETTINGS if s in asked or (_SAFE in asked and s in _IN_SAFE)]
        self._heard: set[tuple[object, ...]] = set()

    def hear(self, told: m.Changed) -> list[ev.Event]:
        self._unheard = [setting for setting in self._unheard if setting != told.setting]
        news = told.setting, told.value, told.note, told.least_cosine
        if news in self._heard or len(self._heard) >= _MOST_REPORTED:
            return []
        self._heard.add(news)
        return [
            ev.SettingChanged(
                t=told.t,
                setting=told.setting,
                value=told.value,
                note=told.note,
                least_cosine=told.least_cosine,
                for_results=told.for_results,
            )
        ]

    def finish(self, now: int) -> list[ev.Event]:
        return [
            ev.SettingChanged(t=now, setting=setting, note=_SETTINGS[setting][2])
            for setting in self._unheard
        ]

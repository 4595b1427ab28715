"""A step of a verdict as a command to paste."""

import shlex
from collections.abc import Sequence

from wsiprof.analysis.diagnosis import script_changes
from wsiprof.analysis.diagnosis.case import Case

# A command to paste must not overwrite the session, and the blocks reader refuses the other two.
_DROPPED = ("--out",)
_NOT_WITH_BLOCKS = ("--supertile", "--openslide-cache")
# The edits of a script that --apply can make for it.
_APPLIED_AS = {
    script_changes.AUTOCAST: "autocast=fp16",
    script_changes.SET_CACHE: "openslide_cache=1GiB",
    script_changes.SERVE_BLOCKS: "reader=blocks",
    "pin_memory=True": "pin_memory=true",
}


def command_for(case: Case, flags: Sequence[str], earlier: Sequence[str] = ()) -> str | None:
    """With the flags of the `earlier` steps too. None where only an edit can take the step."""
    if not flags:
        return None
    return _record(case, flags) if case.origin.own_loop else _run(case, flags, earlier)


def _record(case: Case, flags: Sequence[str]) -> str | None:
    words = case.lane.head.command
    if words[1:2] != ["record"]:
        return None
    dropped = {*_DROPPED, *flags[::2], *(_NOT_WITH_BLOCKS if "blocks" in flags else ())}
    if "--decode" in flags:  # They count threads in one way, and processes in the other.
        dropped |= {"--workers", "--prefetch"}
    kept = [
        word
        for previous, word in zip(["", *words], words, strict=False)
        if word.partition("=")[0] not in dropped and previous not in dropped
    ]
    return shlex.join([*kept, *flags])


def _run(case: Case, flags: Sequence[str], earlier: Sequence[str]) -> str | None:
    if not all(_is_variable(flag) or _as_change(case, flag) for flag in flags):
        return None
    every, settings = [*earlier, *flags], case.settings
    changes = [*settings.apply, *filter(None, (_as_change(case, flag) for flag in every))]
    latest = {_setting(change): change for change in changes}
    variables = [*filter(_is_variable, every)]
    words = ["wsiprof", "run", *(word for each in latest.values() for word in ("--apply", each))]
    words += ["--", *(["env", *variables] if variables else []), *settings.command]
    move = f"cd {shlex.quote(settings.folder)} && " if settings.folder else ""
    return move + shlex.join(words)


def _as_change(case: Case, flag: str) -> str | None:
    """None too for one that this run asked for in vain, or found to be unsafe."""
    change = flag if _setting(flag) == "num_workers" else _APPLIED_AS.get(flag)
    setting, log = _setting(change or ""), case.lane.timeline.command
    is_vain = setting in map(_setting, case.settings.apply) and not log.has_applied(setting)
    return None if is_vain or log.would_change_results(setting) else change


def _setting(change: str) -> str:
    return change.partition("=")[0]


def _is_variable(flag: str) -> bool:
    return "=" in flag and _setting(flag).isupper()

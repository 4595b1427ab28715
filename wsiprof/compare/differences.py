"""What a result says of its circumstances, and where two results disagree."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from wsiprof.analysis.report.notices import command_line
from wsiprof.events.facts import Engine, Run, Slide
from wsiprof.settings import Role, settings_with

#: Values by group and name.
Facts = dict[tuple[str, str], Any]

GROUPS = ("applied", "settings", "weights", "slide", "coordinates", "code", "machine", "libraries")
_SLIDE_FACTS = {
    "settings": ("reader",),
    "slide": ("fingerprint", "width", "height", "block"),
    "coordinates": ("coords_sha256", "tiles", "level", "read_size"),
}
_PLACES, _ROUNDING = settings_with(Role.PLACE), settings_with(Role.ROUNDING)
# These say where things are, or follow from the rest, or change by the minute.
_IGNORED = (*_PLACES, "apply", "compile", "shm_queue_bytes", "batch_bytes", "shm_free_bytes")
# The slides' own facts show what the other settings came to, and the weights have their hash.
_WORK_SETTINGS = {*settings_with(Role.MODEL), "transform", "max_tiles", "also_model"} - {
    *_ROUNDING,
    "weights",
}
_WORK = {
    *(("settings", name) for name in _WORK_SETTINGS),
    *(("slide", name) for name in ("count", "fingerprint", "width", "height")),
    *(("coordinates", name) for name in _SLIDE_FACTS["coordinates"]),
    ("weights", "sha256"),
}


@dataclass(frozen=True)
class Difference:
    """`changes_work` means that the two did not compute the same thing."""

    group: str
    name: str
    baseline: Any
    value: Any
    changes_work: bool


def facts_of(run: Run, engine: Engine | None, **method: object) -> Facts:
    """Settings are those in force, so a default and the same value typed out are equal."""
    machine = msgspec.to_builtins(run.machine)
    in_force = msgspec.to_builtins(engine) if engine else {}
    libraries = machine.pop("libraries") | (in_force.pop("libraries", None) or {})
    gpu, weights = machine.pop("gpu") or {}, in_force.pop("weights", None) or {}
    in_force.pop("further", None)  # --also-model says the same.
    settings = run.settings | method | in_force
    given = run.typed_settings
    settings |= {"embeddings": bool(given.embeddings), "stage": bool(given.stage)}
    if gpu:
        machine["gpus"] = 1
    if weights:
        settings.pop("weights", None)
    if engine and engine.transform:
        settings |= {"crop": engine.transform.crop, "interpolation": engine.transform.interpolation}
    if not run.origin.own_loop:
        settings["command"] = command_line(run)
    # A looping run opens its slides many times.
    slides = list({slide.path: slide for slide in run.slides}.values())
    groups: dict[str, dict[str, Any]] = {
        "settings": settings,
        "weights": weights,
        "slide": {
            "count": len(slides),
            "name": _distinct([Path(slide.path).name for slide in slides]),
        },
        "coordinates": {},
        "code": {"version": run.wsiprof_version, "commit": run.wsiprof_commit},
        "machine": machine | {f"gpu_{name}": value for name, value in gpu.items()},
        "libraries": libraries,
    }
    for group, names in _SLIDE_FACTS.items():
        groups[group] |= {name: _over_slides(slides, name) for name in names if slides}
    return {
        (group, name): value
        for group, values in groups.items()
        for name, value in values.items()
        if name not in _IGNORED
    }


def differences(baseline: Facts, other: Facts) -> list[Difference]:
    found = []
    for key in sorted(baseline | other, key=lambda key: GROUPS.index(key[0])):
        before, after = baseline.get(key), other.get(key)
        # An option that one side lacks and the other leaves off is no difference.
        if before == after or (not (before or after) and (key in baseline) != (key in other)):
            continue
        # Elsewhere None is unknown, which does not show that the work differed.
        known = None not in (before, after) or key[1] == "max_tiles"
        found.append(Difference(*key, before, after, known and key in _WORK))
    return found


def _over_slides(slides: list[Slide], name: str) -> object:
    values = [getattr(slide, name) for slide in slides]
    return _distinct(["x".join(map(str, v)) if isinstance(v, tuple) else v for v in values])


def _distinct(values: list[Any]) -> object:
    distinct = sorted(set(values) - {None})
    return distinct if len(distinct) > 1 else next(iter(distinct), None)

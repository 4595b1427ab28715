"""`--redact`: text is removed before the fold, so no verdict, alert or output can quote it.

Numbers and enumerations pass. Any other field is blanked unless it is listed here, so a field
that the format gains later is private until somebody decides otherwise.
"""

import re
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from wsiprof import events as ev
from wsiprof.analysis.diagnosis.rules.workers import READING_FRAMES
from wsiprof.analysis.metrics.stages import OWN_STAGES
from wsiprof.analysis.timeline.readings import NAMED_STAGE
from wsiprof.analysis.timeline.series import ratio
from wsiprof.analysis.timeline.timeline import OLD_PACKING_LIMIT, Timeline
from wsiprof.events import facts, rollups
from wsiprof.events.command import ToolJob
from wsiprof.events.saved_settings import read_settings
from wsiprof.presets import PRESETS
from wsiprof.settings import Precision, Settings

REDACTED = "redacted"
_Struct = TypeVar("_Struct", bound=msgspec.Struct)

_DEVICE = r"(cpu|cuda|mps|xpu)(:\d+)?"
_CAUSE = r"[a-z]+(-[a-z]+)?"
_VERSION = r"\d[\d.]*"
# A projection needs the slides' sizes only as parts of their cohort's.
_COHORT_PARTS = 10**15
_SETTINGS = frozenset(field.name for field in fields(Settings))


def _only(pattern: str) -> Callable[[object], str]:
    """A rule that keeps text of this form."""
    return lambda text: text if isinstance(text, str) and re.fullmatch(pattern, text) else REDACTED


def _settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Advice depends on which options were given, and on the device."""
    device = _only(_DEVICE)(read_settings(settings).device)
    kept = {
        name: value if isinstance(value, int | float | None) else REDACTED
        for name, value in settings.items()
        if name in _SETTINGS
    }
    return kept | {"device": device, "command": [REDACTED]}


def _frames(frames: list[str]) -> list[str]:
    """The functions by which a hung read is known keep their names, without their files."""
    return [
        next(
            (name.strip() + " (redacted)" for name in READING_FRAMES if f.startswith(name)),
            REDACTED,
        )
        for f in frames
    ]


_RULES: dict[tuple[type, str], Callable[[Any], Any]] = {
    (facts.Run, "started_at"): _only(r"\d{4}-[\d:T.+-]+"),
    (facts.Run, "wsiprof_version"): _only(_VERSION),
    (facts.Run, "settings"): _settings,
    (facts.Run, "slide_paths"): lambda paths: [_slide_name(n) for n in range(len(paths))],
    (facts.Run, "listed"): lambda _: [],
    (facts.Run, "devices"): lambda devices: [*map(_only(_DEVICE), devices)],
    (facts.Share, "launcher"): _only(r"(torchrun|RANK|srun|a job array|--share| and )+"),
    (ev.PackedRows, "table"): str,
    (ev.PackedRows, "columns"): dict,
    (ev.Rollup, "stages"): dict,
    (ev.Rollup, "slides"): lambda slides: {n: _scrub(tally) for n, tally in slides.items()},
    (rollups.SlideTally, "cause"): _only(_CAUSE),
    (rollups.KeptStall, "verdict"): lambda verdict: {
        "cause": _only(_CAUSE)(verdict.get("cause")),
        "evidence": [],
        "advice": REDACTED,
    },
    # The makers' names for their hardware.
    (facts.Machine, "cpu"): str,
    (facts.Gpu, "name"): str,
    (ev.GpuUnused, "name"): str,
    # A timm name. A factory or a hub id has a colon.
    (facts.Engine, "model"): _only(r"[a-z][a-z0-9_.-]*"),
    (facts.Engine, "device"): _only(_DEVICE),
    **{
        (kind, "precision"): _only("|".join(get_args(Precision)))
        for kind in (facts.Engine, facts.FurtherModel, ev.FeaturesChecked)
    },
    (facts.Slide, "vendor"): _only(
        r"aperio|argos|dicom|generic-tiff|hamamatsu|huron|leica|mirax|philips|sakura|trestle"
        r"|tifffile|ventana|zeiss"
    ),
    # A number, but as good as a fingerprint.
    (facts.Slide, "file_bytes"): lambda _: None,
    (facts.Sample, "file_bytes"): lambda _: _COHORT_PARTS,
    # Even without the thumbnail, a map is the tissue's outline.
    (ev.SlideOpened, "map"): lambda _: None,
    (ev.FileSystem, "type"): _only(r"[a-z0-9]+(\.(s3fs|sshfs|gcsfuse|rclone))?"),
    (ev.FileRead, "library"): _only("tifffile|zarr|pyvips|h5py|Pillow"),
    (ev.SettingChanged, "setting"): _only(r"[a-z_]+"),
    (ev.SettingChanged, "value"): _only(r"[\d.]+(MiB)?|true|false|blocks|fp16|bf16"),
    (ToolJob, "model"): lambda name: name if name in PRESETS else REDACTED,
    (ev.LoopThread, "name"): _only("MainThread"),
    (facts.ThreadStack, "name"): _only("MainThread"),
    (facts.ThreadStack, "frames"): _frames,
    (ev.Notice, "message"): _only(
        r"[\d,]+ damaged lines of the session file were skipped"
        r"|the session file is cut short, so the end of the run is missing"
    ),
    (ev.Limit, "subject"): _only(
        r"NVML|(host|cgroup) PSI|stacks|read amplification|storage wait|kernel trace"
        r"|GPU( (busy|samples|list|name|driver|memory|power|power limit|clocks|clock events"
        rf"|temperature|processes|use by process|utilisation))?|{OLD_PACKING_LIMIT}"
    ),
    (ev.Limit, "reason"): _only(
        r"no model runs|the model runs on the CPU"
        r"|OpenSlide does not tell storage and decoding apart"
    ),
}


class RedactedTimeline(Timeline):
    """Slides, GPUs and a script's stages are told apart by number."""

    def __init__(self, run: facts.Run) -> None:
        super().__init__(_scrub(run))
        self._cohort_bytes = run.sample.file_bytes if run.sample else None
        self._stage_names: dict[str, str] = {}
        self._gpu_names: dict[str, str] = {}

    def add(self, event: ev.Event) -> None:
        if isinstance(event, ev.TilesRead):
            return
        safe, replace = _scrub(event), msgspec.structs.replace
        own_loop = self.head.origin.own_loop
        if isinstance(event, ev.StageTimed):
            safe = replace(safe, name=self._number(event.name))
        elif isinstance(event, ev.PackedRows) and event.table.startswith(NAMED_STAGE):
            name = self._number(event.table.removeprefix(NAMED_STAGE))
            safe = replace(safe, table=NAMED_STAGE + name)
        elif isinstance(safe, ev.Rollup):
            stages = {
                name if name in OWN_STAGES else self._number(name.removesuffix(" (named)")): sketch
                for name, sketch in safe.stages.items()
            }
            # Where its readings are left, a stall is judged again, in words that can be shown.
            stalls = [replace(s, verdict=None) if s.detailed else s for s in safe.stalls]
            safe = replace(safe, stages=stages, stalls=stalls)
        elif isinstance(event, ev.SlideOpened) and isinstance(safe, ev.SlideOpened):
            name, part = _slide_name(event.slide), ratio(event.facts.file_bytes, self._cohort_bytes)
            parts = round(part * _COHORT_PARTS) if part else None
            slide = replace(safe.facts, id=name, path=name, file_bytes=parts)
            safe = replace(safe, facts=slide)
        elif isinstance(safe, ev.EngineReady) and safe.engine.has_model and not own_loop:
            # A watched model is named for the script's own class.
            safe = replace(safe, engine=replace(safe.engine, model=REDACTED))
        if isinstance(event, ev.EngineReady | ev.GpuIdentified) and event.gpu:
            name = self._gpu_names.setdefault(event.gpu.uuid, f"GPU {len(self._gpu_names) + 1}")
            safe = replace(safe, gpu=replace(_scrub(event.gpu), uuid=name))
        super().add(safe)

    def _number(self, stage: str) -> str:
        return self._stage_names.setdefault(stage, f"stage {len(self._stage_names) + 1}")


def _slide_name(number: int) -> str:
    return f"slide {number + 1}"


def _scrub(struct: _Struct) -> _Struct:
    changes = {
        name: rule(value)
        for name, rule in _rules_of(type(struct)).items()
        if (value := getattr(struct, name)) is not None
    }
    return msgspec.structs.replace(struct, **changes) if changes else struct


def _blank(value: Any) -> Any:
    match value:
        case msgspec.Struct():
            return _scrub(value)
        case list() | tuple():
            return type(value)(map(_blank, value))
        case dict() | bytes():
            return type(value)()
        case int() | float() | None:
            return value
    return REDACTED


@cache
def _rules_of(kind: type[msgspec.Struct]) -> dict[str, Callable[[Any], Any]]:
    """Most events are all numbers, and have none."""
    return {
        field.name: _RULES.get((kind, field.name), _blank)
        for field in msgspec.structs.fields(kind)
        if (kind, field.name) in _RULES or not _is_plain(field.type)
    }


def _is_plain(annotation: Any) -> bool:
    if annotation in (int, float, bool, type(None), ...) or get_origin(annotation) is Literal:
        return True
    parts = get_args(annotation)
    return bool(parts) and all(map(_is_plain, parts))

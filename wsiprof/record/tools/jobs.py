"""A tool's job in wsiprof's terms, from its process and its folders."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath

import msgspec

from wsiprof.events.command import ToolJob
from wsiprof.inputs.slide_names import EXTENSIONS, SLIDE_ENDINGS, slide_id
from wsiprof.probes.job_family import Invocation
from wsiprof.record.tools import scripts
from wsiprof.tool_presets import TOOL_PRESETS, ToolPreset
from wsiprof.tools import trident_folder

# A cohort may have a folder for each slide, on storage that is slow to list.
_MOST_FOLDERS = 100
# A file server's clock may be behind ours.
_CLOCK_SLACK_SECONDS = 2


class Doubt(Exception):
    """No `wsiprof record` command is sure to do the same work."""


class NotYet(Doubt):
    """The job has not come to its features."""


@dataclass(frozen=True)
class _Given:
    process: Invocation
    script: str
    options: Mapping[str, list[str]]

    def value(self, name: str) -> str:
        values = self.options.get(name, [])
        _require(len(values) == 1)
        return values[0]

    def path(self, name: str) -> Path:
        return self.absolute(self.value(name))

    def absolute(self, text: str) -> Path:
        path = Path(self.process.folder, text)
        return path.resolve() if ".." in path.parts else path


def recognise(process: Invocation, own_variables: Mapping[str, str]) -> ToolJob:
    """Raises `Doubt`. `own_variables` are those of the shell that the user started wsiprof in."""
    words = process.command
    at = next((n for n, word in enumerate(words) if word.endswith(".py")), 0)
    script = scripts.SCRIPTS.get(PurePath(words[at]).name) if at else None
    if script is None or (options := script.parse(words[at + 1 :])) is None:
        raise Doubt
    given = _Given(process, words[at], options)
    try:
        job = _clam(given) if script.tool == "clam" else _trident(given)
    except (OSError, ValueError, msgspec.DecodeError):
        raise Doubt from None
    variables = tuple(
        (name, str(given.absolute(value)) if name.startswith("HF_") else value)
        for name in scripts.VARIABLES
        if (value := process.variables.get(name)) not in (None, own_variables.get(name))
    )
    inputs = [job.slides, job.coords, *filter(None, (job.manifest, job.weights))]
    texts = [*inputs, job.embeddings, *job.endings, *(value for _, value in variables)]
    # A job in a container has paths of its own, and a report escapes what it cannot print.
    _require(all(map(os.path.exists, inputs)) and all(text.isprintable() for text in texts))
    return msgspec.structs.replace(job, variables=variables)


def _require(condition: object) -> None:
    if not condition:
        raise Doubt


def _encoder(tool: str, name: str) -> ToolPreset:
    for entry in TOOL_PRESETS[tool].values():
        if entry.name == name:
            return entry
    raise Doubt


def _is_named_alike(file: str) -> bool:
    """Whether wsiprof reads this slide, and names its features as the tools do."""
    is_read = file.lower().endswith(EXTENSIONS) and not file.lower().endswith(".dcm")
    return is_read and slide_id(file) == PurePath(file).stem


def _clam(given: _Given) -> ToolJob:
    encoder, weights = _encoder("clam", given.value("model_name")), None
    _require(int(given.value("target_patch_size")) == encoder.preset.size)
    _require(_is_named_alike(f"slide{given.value('slide_ext')}"))
    if variable := scripts.CLAM_CHECKPOINTS.get(encoder.name):
        _require(given.process.variables.get(variable))
        weights = str(given.absolute(given.process.variables[variable]))
    return ToolJob(
        tool="clam",
        model=encoder.preset.name,
        weights=weights,
        slides=str(given.path("data_slide_dir")),
        manifest=str(given.path("csv_path")),
        coords=str(given.path("data_h5_dir") / "patches"),
        embeddings=str(given.path("feat_dir")),
    )


def _trident(given: _Given) -> ToolJob:
    options, encoder = given.options, _encoder("trident", given.value("patch_encoder"))
    _require(given.value("reader_type") == "openslide")
    size, overlap = int(given.value("patch_size")), int(given.value("overlap"))
    folder = given.path("job_dir") / trident_folder(float(given.value("mag")), size, overlap)
    # wsiprof names the features' folder from the coordinates, whatever theirs is called.
    _require(
        "coords_dir" not in options or given.path("job_dir") / given.value("coords_dir") == folder
    )
    manifest, endings = None, tuple[str, ...]()
    if "slide_path" in options:
        slides = given.path("slide_path")
        _require(
            _is_named_alike(slides.name) and not overlap
        )  # It names an overlap, and cuts none.
        _require_written(given, folder / "patches" / f"{slides.stem}_patches.h5")
    else:
        slides = given.path("wsi_dir")
        # With a cache it takes a few slides at a time, so the rest have no coordinates yet.
        _require(given.value("task") in (("feat",) if "wsi_cache" in options else ("feat", "all")))
        _require_written(given, folder / f"_config_feats_{encoder.name}.json")
        if "custom_list_of_wsis" in options:
            manifest = str(given.path("custom_list_of_wsis"))
        else:
            endings = _endings_to_name(given, slides)
    gpus = dict.fromkeys(map(int, options.get("gpus") or [given.value("gpu")]))
    return ToolJob(
        tool="trident",
        model=encoder.preset.name,
        weights=_trident_weights(given, encoder.name),
        slides=str(slides),
        endings=endings,
        manifest=manifest,
        coords=str(folder / "patches"),
        embeddings=str(given.path("job_dir")),
        gpus=tuple(gpus),
    )


def _require_written(given: _Given, file: Path) -> None:
    """By this job, which writes it once it has its coordinates."""
    if not file.exists() or file.stat().st_mtime < given.process.started - _CLOCK_SLACK_SECONDS:
        raise NotYet


def _trident_weights(given: _Given, encoder: str) -> str | None:
    if "patch_encoder_ckpt_path" in given.options:
        return str(given.path("patch_encoder_ckpt_path"))
    home = given.absolute(given.script).resolve().parent
    listed = (home / scripts.TRIDENT_CHECKPOINTS).read_bytes()
    file = msgspec.json.decode(listed, type=dict[str, str | None]).get(encoder)
    path = home / scripts.TRIDENT_MODEL_ZOO / (file or "")
    return str(path) if file and path.exists() else None


def _endings_to_name(given: _Given, top: Path) -> tuple[str, ...]:
    """None are needed where wsiprof's search of the folder finds just what TRIDENT's does."""
    wanted = tuple(each.lower() for each in given.options.get("wsi_ext", scripts.TRIDENT_ENDINGS))
    is_nested = "search_nested" in given.options
    folders = [files for _, _, files in islice(os.walk(top, followlinks=True), _MOST_FOLDERS)]
    searched = folders if is_nested else folders[:1]
    theirs = [file for files in searched for file in files if file.lower().endswith(wanted)]
    _require(theirs and all(map(_is_named_alike, theirs)))
    ours = sum(file.lower().endswith(SLIDE_ENDINGS) for files in folders for file in files)
    if ours == len(theirs) and (is_nested or len(folders) < _MOST_FOLDERS):
        return ()
    _require(not is_nested)
    return tuple(sorted({PurePath(file).suffix for file in theirs}))

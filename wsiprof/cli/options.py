"""The run options as `--help` shows them: by topic, and only those that apply to the verb."""

from collections.abc import Collection, Mapping
from dataclasses import field, make_dataclass
from typing import Annotated, Any, get_type_hints

from cyclopts import Group, Parameter

from wsiprof.settings import Settings

SLIDES = Group("Which slides", sort_key=1)
TILES = Group("Which tiles", sort_key=2)
SCALE = Group("Scale", sort_key=3)
MODEL = Group("The model", sort_key=4)
DEVICE = Group("Running the model", sort_key=5)
READING = Group("Reading the slides", sort_key=6)
LENGTH = Group("How long to run", sort_key=7)
PROFILING = Group("Extra measurements", sort_key=8)
SAVING = Group("What is saved", sort_key=9)
DISPLAY = Group("What is shown", sort_key=10)

#: Each setting becomes a flag by being listed here. Its help is in the docstring of `Settings`.
_TOPICS = (
    (SLIDES, "slide manifest share"),
    (TILES, "patch_size tile_size overlap min_tissue coords mask"),
    (SCALE, "mag mpp level slide_mpp fallback_mpp"),
    (MODEL, "model weights also_model output_key interpolation crop"),
    (DEVICE, "device precision batch_size compile serial_copy"),
    (READING, "workers prefetch reader supertile openslide_cache decode stage cache_policy"),
    (LENGTH, "max_tiles duration loop sample"),
    (PROFILING, "stacks kernel_trace keep_detail"),
    (SAVING, "embeddings like check_against resume force"),
)


def _options(
    hidden: Collection[str] = (), helps: Mapping[str, str] = {}, repeatable: Collection[str] = ()
) -> Any:
    """The annotation of a parameter that takes every setting, as a dataclass with their names.

    A `hidden` flag is still parsed, so that the verb can say why it does not apply.
    """
    types, usual = get_type_hints(Settings), Settings()
    fields = []
    for topic, names in _TOPICS:
        for name in names.split():
            kind, default = types[name], getattr(usual, name)
            if name in repeatable:
                kind, default = tuple[str, ...], (default,)
            if name in helps:
                kind = Annotated[kind, Parameter(help=helps[name])]
            place = Parameter(group=topic, show=name not in hidden)
            fields.append((name, Annotated[kind, place], field(default=default)))
    options = make_dataclass("Options", fields, namespace={"__doc__": Settings.__doc__})
    options.__module__ = __name__  # Or cyclopts takes it for a class of the standard library.
    return Annotated[options | None, Parameter(name="*", negative=(), show_default=False)]


# Bench and tune time one slide on one device, in passes that they size, and save no session.
_NOT_FOR_TRIALS = (
    *("manifest", "share", "sample", "resume", "like", "check_against", "also_model"),
    *("duration", "loop", "stacks", "kernel_trace", "keep_detail"),
)
_ONE_DEVICE = "cpu, cuda or cuda:N. Default: the first GPU, if there is one."

RunOptions: Any = _options()
BenchOptions: Any = _options(
    hidden=_NOT_FOR_TRIALS,
    repeatable=["model"],
    helps={
        "slide": "The slide to time. Default: a built-in one, the same on every machine.",
        "model": "A preset, a timm name, hf-hub:ID, module:factory or none. Repeat the flag to"
        " time several. Default: resnet50.",
        "device": _ONE_DEVICE,
        "max_tiles": "Tiles in a pass. Default: 128 for a model on a CPU, else up to 16,384.",
        "cache_policy": "warm reads the slide into the page cache at the start. fresh-reader also"
        " restarts the workers before each pass, and drop restarts them and evicts the slide."
        " Default: warm.",
        "embeddings": "Save the embeddings of the last pass in this folder.",
        "force": "Replace an existing result or embeddings.",
    },
)
TuneOptions: Any = _options(
    hidden=(*_NOT_FOR_TRIALS, "cache_policy", "embeddings", "force"),
    helps={
        "slide": "Slides, or folders of them. Only the first slide is timed.",
        "device": _ONE_DEVICE,
        "max_tiles": "Time only this many tiles of the slide, over and over. The printed command"
        " then stops after as many.",
    },
)


def settings_of(options: object | None, **changes: Any) -> Settings:
    """`options` is None if no flag was given."""
    return Settings(**(vars(options) if options else {}) | changes)

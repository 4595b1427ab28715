"""A watched command as a whole: its parts, its loops, its models and its stacks."""

from typing import Literal

import msgspec

from wsiprof.events.base import Event

#: A function, its file and a line.
Place = tuple[str, str, int]
PartName = Literal["imports", "model_load", "before", "loop", "between", "after", "exit"]


class CommandPart(Event, frozen=True, kw_only=True):
    """A span of the command's time. Spans may overlap, since it may have many processes.

    "whole" is sent when the command starts, with no length, and again when it has ended, or, under
    `attach`, as more is sampled. A "model_reload" is no part of its own, and counts as the work
    around it.
    """

    name: Literal["whole", "imports", "model_load", "model_reload", "loop", "exit"]
    start: int


class PythonStarted(Event, frozen=True, kw_only=True):
    """A Python of the command began, or has now let py-spy in and is `traceable`."""

    pid: int
    traceable: bool


class LoopEntered(Event, frozen=True, kw_only=True):
    """A lane begins to run a loop, or comes back to it, as for the next slide."""


class LoopLeft(Event, frozen=True, kw_only=True):
    """The lane has run out of input for now."""


class LoopThread(Event, frozen=True, kw_only=True):
    """The thread that runs the loop, by the kernel's number for it and by Python's name."""

    thread: int
    name: str


class ModelTotals(Event, frozen=True, kw_only=True):
    """Running totals for one model in one loop of one lane.

    `tiles` are all the images that it was given. `twin` tells apart models that are built alike.
    """

    name: str
    parameters: int | None
    twin: int
    tiles: int
    forward_ns: int


class SettingChanged(Event, frozen=True, kw_only=True):
    """`--apply` set a value. With none it left the setting as it was, and `note` says why.

    `least_cosine` is of any tile's output with what it was before, on a model's first batch.
    A setting that was left `for_results` could have changed them.
    """

    setting: str
    value: str | None = None
    note: str | None = None
    least_cosine: float | None = None
    for_results: bool = False


class ToolJob(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A job of CLAM's or TRIDENT's, as `record --like` would be given it. Paths are absolute.

    `model` is a preset. With `endings`, the slides are only the files so named at the top of
    `slides`. `gpus` are those that the job asked for, where -1 is the CPU. `variables` are those
    that it was given and wsiprof was not.
    """

    tool: Literal["clam", "trident"]
    model: str
    slides: str
    coords: str
    embeddings: str
    weights: str | None = None
    manifest: str | None = None
    endings: tuple[str, ...] = ()
    gpus: tuple[int, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()


class ToolRecognised(Event, frozen=True, kw_only=True):
    """By its command line, a process of the command does work that the engine can do too."""

    job: ToolJob


class CallStack(msgspec.Struct, frozen=True, array_like=True):
    """The script's own frames, outermost first, and the library function that they had called."""

    places: tuple[Place, ...]
    calls: str | None


class CommandStacks(Event, frozen=True, kw_only=True):
    """Where the command was. Each of `spans` is a start, an end and an index into `stacks`."""

    stacks: list[CallStack]
    spans: list[tuple[int, int, int]]


class PartTotal(msgspec.Struct, frozen=True, kw_only=True):
    """`stacks` has the time in which each was seen. `loop` matters only for a loop."""

    name: PartName
    loop: int
    ns: int
    stacks: list[tuple[CallStack, int]]


class CommandTotals(Event, frozen=True, kw_only=True):
    """In a long run, these take the place of the parts and the stacks before `t`."""

    parts: list[PartTotal]

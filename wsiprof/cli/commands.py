"""The verbs and their flags. Docstrings here are the help text."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

from wsiprof import __version__
from wsiprof.cli.arguments import overruled_models, take_slides
from wsiprof.errors import InputError
from wsiprof.settings import ReaderChoice, Settings
from wsiprof.units import printable

RunOptions = Annotated[Settings, Parameter(name="*", negative=(), show_default=False)]
Out = Annotated[Path | None, Parameter(help="The session file. Default: a new time-stamped name.")]
Theme = Annotated[
    Literal["dark", "light", "colour-blind"] | None,
    Parameter(help="The colours, which are remembered for next time."),
]
Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
_DEFAULTS = Settings()


def demo(
    *,
    duration: float = 60,
    model: str = "resnet18",
    device: str | None = None,
    reader: ReaderChoice = "auto",
    workers: int | None = None,
    block: int = 256,
    save_slide: Path | None = None,
    out: Out = None,
    force: Flag = False,
    theme: Theme = None,
) -> int:
    """Watch a one-minute run on a generated slide. Needs no download.

    Parameters
    ----------
    duration
        Seconds to run for.
    model
        A timm name, which gets random weights, or none.
    device
        cpu, cuda or cuda:N. Default: the first GPU, if there is one.
    reader
        Choose openslide to see how an ordinary pipeline reads.
    workers
        Reader processes. Default: from the usable cores.
    block
        The size of the slide's stored blocks, from 256 to 4096 px.
    save_slide
        Only write the slide to this file, for other commands to use.
    force
        Replace an existing session.
    """
    from wsiprof.cli import demo

    if save_slide:
        return demo.save_slide(save_slide, block, force)
    settings = Settings(
        duration=duration, model=model, device=device, reader=reader, workers=workers, force=force
    )
    return demo.run_demo(settings, out, theme, block)


def tui(*, settings: RunOptions = _DEFAULTS, out: Out = None, theme: Theme = None) -> int:
    """Run inference on slides, watch it live and save the session."""
    from wsiprof.cli.tui import run_and_watch

    return run_and_watch(settings, out, theme)


def record(*, settings: RunOptions = _DEFAULTS, out: Out = None) -> int:
    """Run inference on slides without the TUI, save the session and print its report."""
    from wsiprof.cli.record import run_headless

    return run_headless(settings, out)


def run(
    *command: str,
    tui: Flag = False,
    out: Out = None,
    stacks: Flag = False,
    keep_detail: Flag = False,
    force: Flag = False,
    theme: Theme = None,
) -> int:
    """Profile your own pipeline, unmodified: `wsiprof run -- python extract.py`.

    Parameters
    ----------
    command
        The command, after `--`.
    tui
        Watch it live. The command's output then goes to a log, which a view shows.
    stacks
        Sample Python stacks through the whole run, for the Stacks view.
    keep_detail
        Never roll up the quiet stretches of a long run. The session then grows without limit.
    force
        Replace an existing session.
    """
    from wsiprof.cli.run import run_command

    return run_command(
        command, out, tui=tui, stacks=stacks, force=force, keep_detail=keep_detail, theme=theme
    )


def replay(*sessions: Path, theme: Theme = None) -> int:
    """Replay a session, or those of one job's ranks; or follow them while they are recorded."""
    from wsiprof.cli.replay import run_replay

    return run_replay(sessions, theme)


def report(*sessions: Path, json: Flag = False) -> int:
    """Print the summary and verdict of sessions. Those of one job's ranks are merged.

    Parameters
    ----------
    json
        Print one JSON object for each session.
    """
    from wsiprof.cli.report import run_report

    return run_report(sessions, json)


@dataclass(frozen=True, kw_only=True)
class _BenchSettings(Settings):
    """Bench's options.

    Parameters
    ----------
    slide
        One slide. Default: a built-in one, the same on every machine.
    model
        A preset, a timm name, hf-hub:ID, module:factory or none. Repeatable. Default: resnet50.
    max_tiles
        Tiles in a pass. Default: 128 for a model on a CPU, else up to 16,384.
    force
        Replace an existing result or embeddings.
    """

    model: tuple[str, ...] = (_DEFAULTS.model,)  # type: ignore[assignment]
    duration: Annotated[float | None, Parameter(show=False)] = None
    loop: Annotated[bool, Parameter(show=False)] = False
    stacks: Annotated[bool, Parameter(show=False)] = False
    kernel_trace: Annotated[bool, Parameter(show=False)] = False
    manifest: Annotated[str | None, Parameter(show=False)] = None
    resume: Annotated[bool, Parameter(show=False)] = False
    sample: Annotated[int | None, Parameter(show=False)] = None
    share: Annotated[str, Parameter(show=False)] = "auto"
    keep_detail: Annotated[bool, Parameter(show=False)] = False


_BENCH_DEFAULTS = _BenchSettings()


def bench(
    *,
    settings: Annotated[
        _BenchSettings, Parameter(name="*", negative=(), show_default=False)
    ] = _BENCH_DEFAULTS,
    repeat: int = 5,
    warmup: int = 1,
    note: str | None = None,
    out: Path | None = None,
) -> int:
    """Time the same tiles from the device, from memory and from the slide, to see what is lost.

    Parameters
    ----------
    repeat
        Timed passes of each rung.
    warmup
        Passes before those.
    note
        A label for the result.
    out
        The result's file. Default: a new time-stamped name.
    """
    from wsiprof.bench.bench import BenchPlan
    from wsiprof.cli.bench import run_bench

    models = list(dict.fromkeys(settings.model))
    options: dict[str, Any] = vars(settings) | {"model": models[0]}
    return run_bench(BenchPlan(Settings(**options), models, warmup, repeat, note), out)


def tune(
    *,
    settings: RunOptions = _DEFAULTS,
    budget: float = 60,
    allow: Annotated[
        tuple[Literal["precision", "gpu-decode", "compile"], ...],
        Parameter(negative=(), show_default=False),
    ] = (),
) -> int:
    """Find the fastest reader, workers, batch size and prefetch, and print the command to run.

    Parameters
    ----------
    budget
        Seconds to search for, once the model is loaded.
    allow
        Also try this, though it changes the embeddings a little. Repeatable.
    """
    from wsiprof.cli.tune import run_tune

    return run_tune(settings, budget, allow)


def compare(
    *results: Path,
    json: Flag = False,
    tui: Flag = False,
    fail_if_slower: Annotated[float | None, Parameter(name="--fail-if-slower")] = None,
    theme: Theme = None,
) -> int:
    """Set sessions or bench results side by side, the first as the baseline.

    Parameters
    ----------
    results
        Two or more files, or folders that each hold repeats of one run.
    json
        Print one JSON object.
    tui
        Show them in a view in which the baseline can be changed.
    fail_if_slower
        Exit with 1 if a whole confidence interval is slower by more than this percentage, and
        with 2 if a run cannot be judged.
    """
    from wsiprof.cli.compare import run_compare

    return run_compare(results, as_json=json, tui=tui, fail_if_slower=fail_if_slower, theme=theme)


def export(
    session: Path,
    /,
    *,
    format: Literal["perfetto", "html", "csv"],
    out: Path,
    redact: Flag = False,
    force: Flag = False,
) -> int:
    """Write a session as a Perfetto trace, an HTML report or a CSV of its batches.

    Parameters
    ----------
    format
        What to write.
    out
        The file to write.
    redact
        Leave out paths, slide, host and user names, the command line and the thumbnail.
    force
        Replace an existing file.
    """
    from wsiprof.cli.export import run_export

    return run_export(session, format, out, redact=redact, force=force)


def doctor(*, slide: Path | None = None) -> int:
    """Say what can be measured on this machine, and why not.

    Parameters
    ----------
    slide
        Also show this slide's layout and what reading it will cost. Of several, the first.
    """
    from wsiprof.cli.doctor import run_doctor

    return run_doctor(slide)


def models(*, json: Flag = False) -> int:
    """List the encoder presets that --model takes.

    Parameters
    ----------
    json
        Print them as one JSON list.
    """
    from wsiprof.cli.models import run_models

    return run_models(json)


def dispatch() -> int:
    app = App(
        name="wsiprof",
        help="A live terminal profiler for whole-slide image inference. Start with `wsiprof demo`.",
        version=__version__,
        # A verdict's flags can then be added to the command that it was given for.
        default_parameter=Parameter(allow_repeating=True),
    )
    verbs: tuple[Callable[..., int], ...] = (
        *(demo, tui, record, run, replay, report),
        *(bench, compare, tune, export, models, doctor),
    )
    for position, verb in enumerate(verbs):
        app.command(verb, sort_key=position)
    words = sys.argv[1:]
    # Without the mark, a flag such as --out would be taken from the command.
    if words[:1] == ["run"] and not {"--", "--help", "-h"}.intersection(words):
        raise InputError("put `--` before the command, as in `wsiprof run -- python script.py`")
    words, slides = take_slides(words)
    try:
        chosen, given, _ = app.parse_args(words, exit_on_error=False, print_error=False)
    except UnusedCliTokensError as error:
        extra = " ".join(error.unused_tokens or ())
        raise InputError(f"{extra} follows no flag; a slide goes after --slide") from None
    except CycloptsError as error:
        raise InputError(f"{' '.join(str(error).split()).rstrip('.')} (see --help)") from None
    if slides and "settings" in given.arguments:
        given.arguments["settings"] = replace(given.arguments["settings"], slide=tuple(slides))
    if notice := overruled_models(words):
        print(f"notice: {printable(notice)}", file=sys.stderr)
    return int(chosen(*given.args, **given.kwargs) or 0)

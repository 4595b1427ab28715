"""The verbs and their flags. Docstrings here are the help text."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, CycloptsError, Group, Parameter, UnusedCliTokensError

from wsiprof import __version__
from wsiprof.cli import options
from wsiprof.cli.arguments import overruled_models, take_slides
from wsiprof.cli.options import BenchOptions, RunOptions, TuneOptions, settings_of
from wsiprof.errors import InputError
from wsiprof.settings import ReaderChoice, Settings
from wsiprof.units import printable

# Each of these puts a flag under a heading of the help.
_SLIDES = Parameter(group=options.SLIDES)
_MODEL = Parameter(group=options.MODEL)
_READING = Parameter(group=options.READING)
_LENGTH = Parameter(group=options.LENGTH)
_PROFILING = Parameter(group=options.PROFILING)
_SAVING = Parameter(group=options.SAVING)
_DISPLAY = Parameter(group=options.DISPLAY)
_SEARCH = Parameter(group=Group("The search", sort_key=0))
_GATE = Parameter(group=Group("For scripts and CI", sort_key=11))
_CHANGES = Parameter(group=Group("What to change", sort_key=1))
_INPUT = Parameter(group=Group("What to give", sort_key=0))

_SWITCH = Parameter(negative=(), show_default=False)
Out = Annotated[
    Path | None, _SAVING, Parameter(help="The session file. Default: a new time-stamped name.")
]
Force = Annotated[bool, _SWITCH, _SAVING]
Shown = Annotated[bool, _SWITCH, _DISPLAY]
Theme = Annotated[
    Literal["dark", "light", "colour-blind"] | None,
    _DISPLAY,
    Parameter(help="The colours, which are remembered for next time."),
]


def demo(
    *,
    duration: Annotated[float, _LENGTH] = 60,
    model: Annotated[str, _MODEL] = "resnet18",
    device: Annotated[str | None, _MODEL] = None,
    reader: Annotated[ReaderChoice, _READING] = "auto",
    workers: Annotated[int | None, _READING] = None,
    block: Annotated[int, _READING] = 256,
    save_slide: Annotated[Path | None, _SAVING] = None,
    out: Out = None,
    force: Force = False,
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


def tui(*, settings: RunOptions = None, out: Out = None, theme: Theme = None) -> int:
    """Run inference on slides, watch it live and save the session."""
    from wsiprof.cli.tui import run_and_watch

    return run_and_watch(settings_of(settings), out, theme)


def record(*, settings: RunOptions = None, out: Out = None) -> int:
    """Run inference on slides without the TUI, save the session and print its report."""
    from wsiprof.cli.record import run_headless

    return run_headless(settings_of(settings), out)


def run(
    *command: Annotated[str, _INPUT],
    apply: Annotated[tuple[str, ...], _SWITCH, _CHANGES] = (),
    tui: Shown = False,
    out: Out = None,
    stacks: Annotated[bool, _SWITCH, _PROFILING] = False,
    keep_detail: Annotated[bool, _SWITCH, _PROFILING] = False,
    force: Force = False,
    theme: Theme = None,
) -> int:
    """Profile your own pipeline, unmodified: `wsiprof run -- python extract.py`.

    Parameters
    ----------
    command
        The command, after `--`.
    apply
        Change a setting from outside, as in num_workers=16. The others are prefetch_factor,
        pin_memory, openslide_cache, reader=blocks, and autocast=fp16 or bf16. safe picks all that
        leave the results the same, bit for bit. You can repeat the flag.
    tui
        Watch it live. The command's output then goes to a log, which you can read there.
    stacks
        Sample Python stacks through the whole run, for the Stacks view.
    keep_detail
        Keep every reading of a long run. By default its quiet stretches are summarised, so that
        the session stays small.
    force
        Replace an existing session.
    """
    from wsiprof.cli.run import run_command

    return run_command(
        command,
        out,
        tui=tui,
        stacks=stacks,
        force=force,
        keep_detail=keep_detail,
        theme=theme,
        apply=apply,
    )


def attach(
    pid: Annotated[int | None, _INPUT] = None,
    /,
    *,
    tui: Shown = False,
    duration: Annotated[float | None, _LENGTH] = None,
    out: Out = None,
    force: Force = False,
    theme: Theme = None,
) -> int:
    """Profile a job that is already running. It is only looked at, and goes on as it was.

    Parameters
    ----------
    pid
        The job's process, or its shell, its launcher or one of its workers. Leave it out to list
        your likely jobs.
    tui
        Watch it live.
    duration
        Seconds to sample for. Default: until Ctrl-C, or until the job ends.
    force
        Replace an existing session.
    """
    from wsiprof.cli.attach import run_attach

    return run_attach(pid, out, tui=tui, duration=duration, force=force, theme=theme)


def replay(*sessions: Annotated[Path, _INPUT], theme: Theme = None) -> int:
    """Replay a session in the terminal, or follow one while it is being recorded.

    Parameters
    ----------
    sessions
        A session file, or the files of all the ranks of one job.
    """
    from wsiprof.cli.replay import run_replay

    return run_replay(sessions, theme)


def report(*sessions: Annotated[Path, _INPUT], json: Shown = False) -> int:
    """Print a session's summary, and the verdict on what limited its speed.

    Parameters
    ----------
    sessions
        Session files. The files of one job's ranks are merged into one report.
    json
        Print one JSON object for each session.
    """
    from wsiprof.cli.report import run_report

    return run_report(sessions, json)


def bench(
    *,
    settings: BenchOptions = None,
    repeat: Annotated[int, _LENGTH] = 5,
    warmup: Annotated[int, _LENGTH] = 1,
    note: Annotated[str | None, _SAVING] = None,
    out: Annotated[Path | None, _SAVING] = None,
) -> int:
    """Time the model alone, then with tiles from memory, then with tiles from the slide.

    The steps between these speeds show where time is lost.

    Parameters
    ----------
    repeat
        How many times each speed is measured.
    warmup
        How many passes to make first, which are not timed.
    note
        A label for the result.
    out
        The result's file. Default: a new time-stamped name.
    """
    from wsiprof.bench.bench import BenchPlan
    from wsiprof.cli.bench import run_bench

    models = list(dict.fromkeys(settings.model)) if settings else [Settings().model]
    plan = BenchPlan(settings_of(settings, model=models[0]), models, warmup, repeat, note)
    return run_bench(plan, out)


def tune(
    *,
    settings: TuneOptions = None,
    budget: Annotated[float, _SEARCH] = 60,
    allow: Annotated[
        tuple[Literal["precision", "gpu-decode", "compile"], ...], _SWITCH, _SEARCH
    ] = (),
) -> int:
    """Find the fastest reader, workers, batch size and prefetch, and print the command to run.

    The search starts from the settings that you give. Options that only matter to a whole run, as
    --embeddings does, are copied into the printed command.

    Parameters
    ----------
    budget
        Seconds to search for, once the model is loaded.
    allow
        Also try this. precision and compile change the embeddings a little. You can repeat the
        flag.
    """
    from wsiprof.cli.tune import run_tune

    return run_tune(settings_of(settings), budget, allow)


def compare(
    *results: Annotated[Path, _INPUT],
    json: Shown = False,
    tui: Shown = False,
    fail_if_slower: Annotated[float | None, Parameter(name="--fail-if-slower"), _GATE] = None,
    theme: Theme = None,
) -> int:
    """Compare sessions or bench results with the first one, which is the baseline.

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
    session: Annotated[Path, _INPUT],
    /,
    *,
    format: Annotated[Literal["perfetto", "html", "csv"], _SAVING],
    out: Annotated[Path, _SAVING],
    redact: Annotated[bool, _SWITCH, _SAVING] = False,
    force: Force = False,
) -> int:
    """Write a session as a Perfetto trace, an HTML report or a CSV of its batches.

    Parameters
    ----------
    session
        The session file.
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


def doctor(*, slide: Annotated[Path | None, _SLIDES] = None) -> int:
    """Say what can be measured on this machine, and why anything else cannot.

    Parameters
    ----------
    slide
        Also show this slide's layout and what reading it will cost. If you give several slides,
        the first is shown.
    """
    from wsiprof.cli.doctor import run_doctor

    return run_doctor(slide)


def models(*, json: Shown = False) -> int:
    """List the encoder presets that --model takes.

    Parameters
    ----------
    json
        Print them as one JSON list.
    """
    from wsiprof.cli.models import run_models

    return run_models(json)


_VERBS: dict[str, tuple[Callable[..., int], ...]] = {
    "Run and profile": (demo, tui, record, run, attach),
    "Look at a saved session": (replay, report, compare, export),
    "Find faster settings": (bench, tune),
    "See what is available": (models, doctor),
}


def dispatch() -> int:
    app = App(
        name="wsiprof",
        help="A live terminal profiler for whole-slide image inference. Start with `wsiprof demo`.",
        version=__version__,
        # A verdict's flags can then be added to the command that it was given for.
        default_parameter=Parameter(allow_repeating=True),
    )
    for place, (topic, verbs) in enumerate(_VERBS.items()):
        group = Group(topic, sort_key=place)
        for position, verb in enumerate(verbs):
            app.command(verb, group=group, sort_key=position)
    app["--help"].group = app["--version"].group = Group("About wsiprof", sort_key=len(_VERBS))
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

"""Consoles that print text as text, whatever brackets or colons it holds."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.table import Table

from wsiprof.errors import InputError
from wsiprof.units import printable


def console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    # A file has no width, and paths broken across lines cannot be searched for.
    width = None if stream.isatty() else 1000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_pairs(out: Console, rows: list[tuple[str, str]]) -> None:
    """Labels in one column and text, wrapped, in the other."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True, min_width=13)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(printable(label), printable(text))
    print_table(out, table)


def print_table(out: Console, table: Table) -> None:
    with out.capture() as captured:
        out.print(table)
    out.file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty() and sys.stderr.isatty()


def require_terminal(command: str, alternative: str) -> None:
    if not has_terminal():
        raise InputError(f"`wsiprof {command}` needs a terminal; use `wsiprof {alternative}` here")


@contextmanager
def steps(total: float, first: str = "starting") -> Iterator[Callable[..., None]]:
    """Progress on stderr: a bar on a terminal, or else a line a step. Call it with a step's text,
    and how much is done if that is not one step more.
    """
    from rich import progress as bars

    out = console(stderr=True)
    columns = bars.BarColumn(16), bars.TextColumn("{task.description}", markup=False)
    bar = bars.Progress(*columns, console=out, transient=True, refresh_per_second=2)
    task = bar.add_task(first, total=total)

    def step(text: str, done: float | None = None) -> None:
        bar.update(
            task, description=printable(text), completed=done, advance=1 if done is None else None
        )
        if not out.is_terminal:
            out.print(printable(text))

    with bar if out.is_terminal else nullcontext():
        out.show_cursor()  # After SIGKILL nobody could bring it back.
        yield step

"""`wsiprof compare`: results side by side, for people, as JSON or as a gate."""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from wsiprof.cli.terminal import console, print_pairs, print_table, require_terminal
from wsiprof.cli.terminal_guard import guarded_terminal
from wsiprof.compare import wording
from wsiprof.compare.comparison import Row, compare
from wsiprof.compare.document import as_document
from wsiprof.compare.gate import Gate, judge_gate
from wsiprof.compare.sides import read_sides
from wsiprof.errors import InputError
from wsiprof.units import printable


def run_compare(
    results: Sequence[Path],
    *,
    as_json: bool,
    tui: bool,
    fail_if_slower: float | None,
    theme: str | None,
) -> int:
    if as_json and tui:
        raise InputError("--json and --tui both choose the output; give only one")
    if fail_if_slower is not None and not 0 <= fail_if_slower < math.inf:
        raise InputError(f"--fail-if-slower must be a number from 0 up, not {fail_if_slower:g}")
    sides = read_sides(results)
    if tui:
        require_terminal("compare --tui", "compare")
    rows = compare(sides)
    gate = None if fail_if_slower is None else judge_gate(rows, fail_if_slower)
    if tui:
        from wsiprof.tui.compare_app import CompareApp

        with guarded_terminal():
            CompareApp(sides, rows, theme).run()
    elif as_json:
        print(json.dumps(as_document(rows, gate), indent=2))
    else:
        _print_rows(rows)
    return _tell_gate(gate) if gate else 0


def _print_rows(rows: list[Row]) -> None:
    out, table = console(), Table(box=None, pad_edge=False, header_style="bold")
    name, *figures, finding = wording.HEADINGS
    table.add_column(name, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column(finding, no_wrap=True)
    for row in rows:
        table.add_row(*map(printable, wording.cells(row)))
    print_table(out, table)
    if legend := wording.legend(rows):
        out.print(legend)
    for row in rows:
        out.print(f"\n{printable(wording.title(row))}", style="bold")
        print_pairs(out, wording.details(row))


def _tell_gate(gate: Gate) -> int:
    sys.stdout.flush()
    reasons = "; ".join(gate.reasons)
    if gate.outcome == "cannot judge":
        raise InputError(f"the gate cannot judge: {reasons}; record it again")
    told = f"Gate of {gate.percent:g}% {gate.outcome}"
    if reasons:
        told += f": {reasons}"
    print(printable(told), file=sys.stderr)
    return int(gate.outcome == "failed")

"""CSV files, however a spreadsheet or a person saved them."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import charset_normalizer

from wsiprof.errors import InputError, first_line

MAX_TABLE_BYTES = 128 << 20
MAX_LINE_CHARACTERS = 1 << 16
#: The first is in no text, and leaves the names in a table of one column whole.
DELIMITERS = "\x1f,;\t|"
_TITLE_LINES = 50
_PADDING = " \t\r\n\xa0\u200b\u202f\ufeff"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_UNIT = re.compile(r"(?<=.)[(\[]([^()\[\]]*)[)\]]$")
_PIXELS = re.compile(r"(px|pix|pixels?)(\W*(at|of)?\W*level\W*0)?|level\W*0(\W*(px|pixels))?", re.I)
_NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Layout:
    """`start` is the number of lines above the data. `columns` has each known name's place."""

    delimiter: str
    start: int
    header: list[str]
    columns: dict[str, int]

    def named(self, cells: list[str]) -> dict[str, str]:
        return {name: cells[at] if at < len(cells) else "" for name, at in self.columns.items()}

    def unit(self, name: str) -> str:
        return _unit(self.header[self.columns[name]])


def open_text(path: str, max_bytes: int) -> io.TextIOWrapper:
    """UTF-8, UTF-16, or the code page in which Excel saves a plain CSV in western countries."""
    try:
        with Path(path).open("rb") as file:
            data = None if Path(path).stat().st_size > max_bytes else file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot open {path}: {first_line(error)}; check the path") from None
    if data is None or len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes >> 20} MiB; check the path")
    if data.startswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook or an archive, not text; save it as CSV")
    # Slide names are not prose, so the library is given next to no sample to judge as language.
    # With its usual sample it takes UTF-8 such as "37°C" for cp1252, and refuses some real lists.
    match = charset_normalizer.from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252", "latin_1"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text; check the path, or save it as UTF-8")
    # A StringIO would take four bytes for each character.
    return io.TextIOWrapper(io.BytesIO(str(match).encode()), "utf-8")


def parse_number(text: str) -> float | None:
    """With a decimal point or a decimal comma."""
    text = text.replace("\u2212", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def column_key(name: str) -> str:
    """The same for `slide_id`, `Slide ID`, `# slideId` and `Slide ID (text)`."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", name).casefold())


def is_pixels(unit: str) -> bool:
    return _PIXELS.fullmatch(unit) is not None


def _unit(name: str) -> str:
    """What a column's name ends with in brackets."""
    found = _UNIT.search(name)
    return found[1].strip() if found else ""


class Table:
    def __init__(self, path: str, max_rows: int, delimiters: str = DELIMITERS) -> None:
        self.path = path
        self._delimiters = delimiters
        self._text = open_text(path, MAX_TABLE_BYTES)
        lines = sum(part.count("\n") for part in iter(lambda: self._text.read(1 << 20), ""))
        if lines > max_rows + _TITLE_LINES:
            raise InputError(f"{path} has {lines:,} rows, over the limit of {max_rows:,}; split it")

    def find_header(
        self, names: Collection[str], is_data: Callable[[dict[str, str]], bool]
    ) -> Layout | None:
        """The line near the top that has the most of `names`.

        A title or a cell may hold such a name too. Where several lines do, the header is the one
        nearest above the first row that `is_data`.
        """
        known = {column_key(name): name for name in names}
        top = list(self._first_rows())
        found = [Layout(d, line, cells, _columns(cells, known)) for line, d, cells in top]
        found = sorted((each for each in found if each.columns), key=lambda x: -len(x.columns))

        def distance_to_data(layout: Layout) -> tuple[float, int]:
            for line, delimiter, cells in top:
                below = line > layout.start and delimiter == layout.delimiter
                if below and is_data(layout.named(cells)):
                    return line, line - layout.start
            return math.inf, 0

        if not found:
            return None
        best = min(found, key=distance_to_data) if len({x.start for x in found}) > 1 else found[0]
        spellings = [(column_key(cell), _unit(cell)) for cell in best.header]
        for name, place in best.columns.items():
            if spellings.count(spellings[place]) > 1:
                raise self.error(best.start, f"two columns are named {name}; remove one")
        return best

    def assume_header(self, names: list[str], fits: Callable[[str], bool]) -> Layout | None:
        """For a table with no header, whose first row must have a cell that `fits` each name."""
        top = enumerate(islice(self._lines(), _TITLE_LINES), 1)
        first = next((line for line, text in top if text.strip() and not _is_comment(text)), None)
        for line, delimiter, cells in self._first_rows():
            if line == first and len(cells) == len(names) and all(map(fits, cells)):
                # In a single column, what looks like a comment above may be a name.
                start = line - 1 if len(names) > 1 else 0
                return Layout(delimiter, start, names, {n: i for i, n in enumerate(names)})
        return None

    def rows(
        self, layout: Layout, is_value: Callable[[str], bool] = lambda cell: False
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and cells, which are at least as many as the header's.

        `is_value` tells a row from a comment where its only text begins as a comment does.
        """
        reader = csv.reader(
            islice(self._lines(), layout.start, None),
            delimiter=layout.delimiter,
            skipinitialspace=True,
            strict=True,
        )
        width, line = len(layout.header), layout.start
        try:
            for raw in reader:
                line = layout.start + reader.line_num
                cells = [cell.strip(_PADDING) for cell in raw]
                if not any(cells) or cells == layout.header:
                    continue
                if _is_comment(cells[0]) and not _is_full_row(cells, layout, is_value):
                    continue
                if any(cells[width:]):
                    problem = f"it has {len(cells)} cells for {width} columns"
                    raise self.error(line, f"{problem}; quote values with {layout.delimiter!r}")
                yield line, cells + [""] * (width - len(cells))
        except csv.Error as error:
            raise self.error(line + 1, f"{first_line(error)}; check its quotes") from None

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}")

    def _lines(self) -> Iterator[str]:
        self._text.seek(0)
        lines = iter(lambda: self._text.readline(MAX_LINE_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_CHARACTERS:
                limit = f"the limit of {MAX_LINE_CHARACTERS:,} characters"
                raise self.error(number, f"it is over {limit}; check that this is a CSV file")
            # Space after a closing quote would fail the strict reading that finds unclosed ones.
            yield line.rstrip(" \n") + "\n"

    def _first_rows(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each of the first lines, as each delimiter would cut it."""
        for line, text in enumerate(islice(self._lines(), _TITLE_LINES), 1):
            for delimiter in self._delimiters:
                with suppress(csv.Error):
                    bare = [text.removeprefix("# ")]  # As numpy.savetxt writes a header.
                    cells = next(csv.reader(bare, delimiter=delimiter, skipinitialspace=True))
                    whole = delimiter == DELIMITERS[0]
                    # `slide_id;` is the header of a table with semicolons.
                    if not (whole and re.search(r"^[,;\t|]|[,;\t|]\s*$", text)):
                        yield line, delimiter, [cell.strip(_PADDING) for cell in cells]


def _columns(cells: list[str], known: dict[str, str]) -> dict[str, int]:
    """Of `x`, `x (px)` and `x (mm)` in one header, the earlier here is taken."""
    places = [place for place, cell in enumerate(cells) if column_key(cell) in known]
    units = {place: _unit(cells[place]) for place in places}
    places.sort(key=lambda place: (not units[place], is_pixels(units[place]), -place))
    return {known[column_key(cells[place])]: place for place in places}


def _is_full_row(cells: list[str], layout: Layout, is_value: Callable[[str], bool]) -> bool:
    """A spreadsheet pads a comment with empty cells, and spaces cut one into words."""
    width = len(layout.header)
    if len(cells) < width or any(cells[width:]) or layout.delimiter == " ":
        return False
    return any(cells[1:]) or is_value(cells[0])


def _is_comment(text: str) -> bool:
    return text == "#" or text.startswith("# ")

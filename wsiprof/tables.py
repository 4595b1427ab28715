"""CSV files, however a spreadsheet or a person saved them."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from wsiprof.errors import InputError, first_line

MAX_TABLE_BYTES = 128 << 20
MAX_LINE_CHARACTERS = 1 << 16
#: The first is in no text, and leaves the names in a table of one column whole.
DELIMITERS = "\x1f,;\t|"
_TITLE_LINES = 50
_PADDING = " \t\r\n\xa0\u200b\u202f\ufeff"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Layout:
    """`start` is the number of lines above the data. `columns` has each known name's place."""

    delimiter: str
    start: int
    header: list[str]
    columns: dict[str, int]


def open_text(path: str, max_bytes: int) -> io.TextIOWrapper:
    """Unicode, or else the code page in which Excel saves a plain CSV in western countries."""
    try:
        with Path(path).open("rb") as file:
            data = None if Path(path).stat().st_size > max_bytes else file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot open {path}: {first_line(error)}; check the path") from None
    if data is None or len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes >> 20} MiB; check the path")
    if data.startswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook or an archive, not text; save it as CSV")
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data:
        raise InputError(f"{path} is not text; check the path, or save it as UTF-8")
    elif not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            encoding = "cp1252"
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace")


def parse_number(text: str) -> float | None:
    """With a decimal point or a decimal comma."""
    text = text.replace("\u2212", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def column_key(name: str) -> str:
    """The same for `slide_id`, `Slide ID` and `# slideId`."""
    return re.sub(r"[\W_]", "", name.casefold())


class Table:
    def __init__(self, path: str, max_rows: int, delimiters: str = DELIMITERS) -> None:
        self.path = path
        self._delimiters = delimiters
        self._text = open_text(path, MAX_TABLE_BYTES)
        lines = sum(part.count("\n") for part in iter(lambda: self._text.read(1 << 20), ""))
        if lines > max_rows + _TITLE_LINES:
            raise InputError(f"{path} has {lines:,} rows, over the limit of {max_rows:,}; split it")

    def find_header(self, names: Collection[str]) -> Layout | None:
        """The line near the top that has the most of `names`."""
        known = {column_key(name): name for name in names}
        best = None
        for line, delimiter, cells in self._first_rows():
            keys = [column_key(cell) for cell in cells]
            columns = {known[key]: place for place, key in enumerate(keys) if key in known}
            if len(columns) > (len(best.columns) if best else 0):
                best = Layout(delimiter, line, cells, columns)
        for name in best.columns if best else ():
            if best and list(map(column_key, best.header)).count(column_key(name)) > 1:
                raise self.error(best.start, f"two columns are named {name}; remove one")
        return best

    def assume_header(self, names: list[str], fits: Callable[[str], bool]) -> Layout | None:
        """For a table with no header, whose first row must have a cell that `fits` each name."""
        top = enumerate(islice(self._lines(), _TITLE_LINES), 1)
        first = next((line for line, text in top if text.strip() and not _is_comment(text)), None)
        for line, delimiter, cells in self._first_rows():
            if line == first and len(cells) == len(names) and all(map(fits, cells)):
                return Layout(delimiter, line - 1, names, {n: i for i, n in enumerate(names)})
        return None

    def rows(self, layout: Layout) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and cells, which are at least as many as the header's."""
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
                if not any(cells) or cells == layout.header or _is_comment(cells[0]):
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


def _is_comment(text: str) -> bool:
    return text == "#" or text.startswith("# ")

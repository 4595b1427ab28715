"""A running job's source files, which show where its loops begin and end."""

import ast
import linecache
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from wsiprof.events.command import Place

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FILES = 256


class Extent(NamedTuple):
    """Lines of a file, or with no lines all of a function."""

    file: str
    lines: range | None
    function: str | None = None

    def holds(self, place: Place) -> bool:
        function, file, line = place
        return file == self.file and (
            line in self.lines if self.lines else function == self.function
        )


class Code:
    """Files are read as the process sees them, which may be in a container."""

    def __init__(self, pid: int) -> None:
        self._pid = pid

    def _path(self, file: str) -> str:
        return f"/proc/{self._pid}/{'root' if file.startswith('/') else 'cwd/'}{file}"

    def line(self, place: Place) -> str:
        return linecache.getline(self._path(place[1]), place[2])

    def loop_around(self, place: Place) -> Extent | None:
        """The innermost. A generator's loop only hands things on to the loop that uses them."""
        around = [lines for lines in _loops_in(self._path(place[1])) if place[2] in lines]
        return Extent(place[1], min(around, key=len)) if around else None


@lru_cache(_FILES)
def _loops_in(path: str) -> list[range]:
    with suppress(SyntaxError, ValueError, RecursionError):
        return [
            range(node.lineno, (node.end_lineno or node.lineno) + 1)
            for node in ast.walk(ast.parse("".join(linecache.getlines(path))))
            if isinstance(node, _LOOPS)
            and not any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(node))
        ]
    return []

"""Standard output and error that fail neither on a character nor on a reader who has left."""

import codecs
import io
import sys
import unicodedata
from typing import Any, TextIO

_ERRORS = "wsiprof-plain"
_PLAIN = {"µ": "u", "→": "->", "…": "...", "±": "+/-", "°": " ", "·": ".", "─": "-", "│": "|"}


class _Output(io.FileIO):
    """Drops what its reader, such as `head`, no longer wants.

    The verb then runs to its own end, and its exit code tells of its work and not of the pipe.
    """

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def harden_streams() -> None:
    codecs.register_error(_ERRORS, _spell_plainly)
    sys.stdout, sys.stderr = _hardened(sys.stdout), _hardened(sys.stderr)


def _hardened(stream: TextIO | None) -> TextIO:
    if stream is None:  # It was closed before we started.
        return io.StringIO()
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    stream.reconfigure(errors=_ERRORS)  # Textual writes to the original.
    output = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
    by_line = stream.line_buffering or stream.write_through
    return io.TextIOWrapper(output, stream.encoding, _ERRORS, line_buffering=by_line)


def _spell_plainly(error: UnicodeError) -> tuple[str | bytes, int]:
    """A stand-in for the first character that the stream's encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    character, after = error.object[error.start], error.start + 1
    if character in _PLAIN:
        return _PLAIN[character], after
    category = unicodedata.category(character)
    if category == "Cs" and "\udc80" <= character <= "\udcff":
        return character.encode(errors="surrogateescape"), after  # A byte of a file's name.
    # A screen's symbols keep to their one cell, and a name's letters can still be told apart.
    return "#" if category[0] == "S" else character.encode("ascii", "backslashreplace"), after

"""JSON as other tools save it, and how much of it a reader will take."""

import json
import os
import re
from typing import BinaryIO

import msgspec

from wsiprof.units import MIB

MAX_LINE_BYTES = 128 * MIB
MAX_LINE_VALUES = 10_000_000
MAX_DOCUMENT_BYTES = 512 * MIB
MAX_DOCUMENT_VALUES = 40_000_000
MAX_NESTING = 64

#: What decoding and checking may raise.
DAMAGE = (msgspec.DecodeError, ValueError, OverflowError, RecursionError, MemoryError)
_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class TooLarge(ValueError):
    """Says which limit was passed."""


def read_line(file: BinaryIO) -> bytes | None:
    """None if it is too long."""
    line = file.readline(MAX_LINE_BYTES + 1)
    return line if len(line) <= MAX_LINE_BYTES else None


def read_document(file: BinaryIO) -> bytes:
    """The whole file, as UTF-8 with no byte order mark."""
    if (size := file.seek(0, os.SEEK_END)) > MAX_DOCUMENT_BYTES:
        raise TooLarge(
            f"it is over {MAX_DOCUMENT_BYTES // MIB} MiB, and not in lines of at most"
            f" {MAX_LINE_BYTES // MIB} MiB as wsiprof writes them"
        )
    file.seek(0)
    text = as_utf8(file.read(size))
    check_shape(text, MAX_DOCUMENT_VALUES)
    return text


def as_utf8(text: bytes, errors: str = "surrogateescape") -> bytes:
    """By default a damaged byte is kept as it is, so that it costs only the event that holds it."""
    return text.decode(json.detect_encoding(text), errors).encode("utf-8", errors)


def check_shape(text: bytes, max_values: int = MAX_LINE_VALUES) -> None:
    """Done before decoding, since a value takes some thirty times its text's room in memory."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(_ONE_BRACKET, _NOT_STRUCTURE).replace(b'""', b"")
    if len(marks) > 2 * max_values or marks.count(b",") > max_values:
        raise TooLarge(f"it holds over {max_values:,} values in one piece")
    brackets = re.sub(rb'"[^"]*"?', b"", marks).replace(b",", b"")
    for _ in range(MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets or b"[" * (MAX_NESTING + 1) in brackets:
        raise TooLarge(f"it is nested over {MAX_NESTING} deep")

"""Saving and opening bench results."""

import os
import re
from pathlib import Path

import msgspec

from wsiprof.bench.result import FORMAT, VERSION, BenchResult
from wsiprof.errors import InputError, first_line
from wsiprof.events.codec import to_json
from wsiprof.store import json_text, validate
from wsiprof.store.format import Stamp
from wsiprof.system.atomic import written_whole

_STAMP = re.compile(rb'"format"\s*:\s*"%b"' % FORMAT.encode())
_SNIFFED_BYTES = 1 << 20


def is_bench(path: str | os.PathLike[str]) -> bool:
    """False also for a file that cannot be opened, which `wsiprof.load` will explain."""
    try:
        with Path(path).open("rb") as file:
            return bool(_STAMP.search(json_text.as_utf8(file.read(_SNIFFED_BYTES), "replace")))
    except OSError:
        return False


def load_bench(path: str | os.PathLike[str]) -> BenchResult:
    try:
        with Path(path).open("rb") as file:
            text = json_text.read_document(file)
        stamp = msgspec.json.decode(text, type=Stamp)
        if stamp.format != FORMAT:
            raise InputError(f"{path} is not a bench result; give one that `bench` saved")
        if stamp.version > VERSION:
            raise InputError(
                f"{path} has format version {stamp.version}, and this wsiprof reads up to"
                f" {VERSION}; upgrade wsiprof"
            )
        result = msgspec.json.decode(text, type=BenchResult)
        validate.check_numbers(result)
        return result
    except OSError as error:
        raise InputError(f"cannot open {path}: {first_line(error)}; check the path") from None
    except InputError:
        raise
    except json_text.DAMAGE as error:
        raise InputError(
            f"{path} is not a whole bench result ({first_line(error)}); copy or make it again"
        ) from None


def save_bench(result: BenchResult, path: Path) -> None:
    with written_whole(path) as partial:
        partial.write_bytes(msgspec.json.format(to_json(result), indent=1) + b"\n")

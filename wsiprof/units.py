"""Numbers as people read and type them. What was not measured reads "n/a"."""

import math
import re

from wsiprof.errors import InputError

NA = "n/a"
MS = 1_000_000
SECOND = 1_000_000_000
HOUR_SECONDS = 3600
MIB = 1 << 20
GIB = 1 << 30


def parse_size(text: str) -> int:
    """Bytes in "512M", "1GiB" or "1.5 GB". Every prefix is a power of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise InputError(f"{text!r} is not a size; write it like 512MiB or 1GiB")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1 << 10 * power))


def size(amount: float | None) -> str:
    if amount is None:
        return NA
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", 1024)):
        if amount >= scale:
            return f"{number(amount / scale).removesuffix('.0')} {unit}"
    return f"{amount:.0f} B"


def number(value: float | None, unit: str = "") -> str:
    """About three significant digits, with thousands separated."""
    if value is None:
        return NA
    digits = 0 if value >= 99.95 or value == 0 else 1 if value >= 0.995 else 2
    return f"{value:,.{digits}f}{unit}"


def count(value: int | None) -> str:
    return NA if value is None else f"{value:,}"


def percent(fraction: float | None, digits: int = 0) -> str:
    return NA if fraction is None else f"{fraction:.{digits}%}"


def clock(seconds: float | None) -> str:
    """Minutes and seconds, with hours where there are any."""
    if seconds is None:
        return NA
    minutes, rest = divmod(max(0, math.floor(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes:02}:{rest:02}"


def plural(amount: int | None, noun: str) -> str:
    suffix = "" if amount == 1 else "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{count(amount)} {noun}{suffix}"


def printable(text: str) -> str:
    """Text with no control characters, which a terminal would obey instead of showing."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def energy(joules: float | None) -> str:
    if joules is None:
        return NA
    watt_hours = joules / HOUR_SECONDS
    return number(watt_hours, " Wh") if watt_hours < 1000 else number(watt_hours / 1000, " kWh")

"""Events as lines of JSON, and the figures that are worked out from them as JSON too."""

from typing import Any, get_args

import msgspec

from wsiprof.events import AnyEvent, Event

KNOWN_KINDS = frozenset(str(kind.__struct_config__.tag) for kind in get_args(AnyEvent))


class _Tagged(msgspec.Struct):
    kind: str


def _python_number(value: Any) -> Any:
    """A figure from an array is numpy's own kind of float, which a type checker lets pass."""
    return value.item()


to_json = msgspec.json.Encoder(enc_hook=_python_number).encode
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(AnyEvent)


def encode(event: Event) -> bytes:
    return to_json(event) + b"\n"


def to_builtins(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=_python_number)


def decode(line: bytes | msgspec.Raw) -> Event | None:
    """The event, or None for a kind from a later version. Damage raises `msgspec.DecodeError`."""
    try:
        return _decoder.decode(line)
    except msgspec.ValidationError:
        if msgspec.json.decode(line, type=_Tagged).kind in KNOWN_KINDS:
            raise
        return None

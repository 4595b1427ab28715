"""Events as lines of JSON."""

from typing import get_args

import msgspec

from wsiprof.events import AnyEvent, Event

KNOWN_KINDS = frozenset(str(kind.__struct_config__.tag) for kind in get_args(AnyEvent))


class _Tagged(msgspec.Struct):
    kind: str


_encoder = msgspec.json.Encoder()
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(AnyEvent)


def encode(event: Event) -> bytes:
    return _encoder.encode(event) + b"\n"


def decode(line: bytes | msgspec.Raw) -> Event | None:
    """The event, or None for a kind from a later version. Damage raises `msgspec.DecodeError`."""
    try:
        return _decoder.decode(line)
    except msgspec.ValidationError:
        if msgspec.json.decode(line, type=_Tagged).kind in KNOWN_KINDS:
            raise
        return None

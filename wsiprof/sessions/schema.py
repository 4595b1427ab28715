"""The JSON Schema of a finished session. `make schema` writes it to docs/."""

import sys
from typing import Any, Literal

import msgspec

from wsiprof.analysis.report.summary_types import Summary
from wsiprof.events import AnyEvent
from wsiprof.events.codec import KNOWN_KINDS
from wsiprof.events.facts import Run


class SessionDocument(msgspec.Struct):
    """A wsiprof session. `summary` is derived from `events`, under version `rules` of the rules."""

    format: Literal["wsiprof-session"]
    version: Literal[1]
    run: Run
    rules: int
    summary: Summary
    events: list[AnyEvent]


def session_schema() -> dict[str, Any]:
    schema = msgspec.json.decode(msgspec.json.encode(msgspec.json.schema(SessionDocument)))
    events = schema["$defs"]["SessionDocument"]["properties"]["events"]["items"]
    del events["discriminator"]
    events["anyOf"].append(
        {
            "description": "A kind from a later release. Readers skip it.",
            "type": "object",
            "required": ["kind"],
            "properties": {"kind": {"type": "string", "not": {"enum": sorted(KNOWN_KINDS)}}},
        }
    )
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(session_schema())) + b"\n")

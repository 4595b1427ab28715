"""A live terminal profiler for whole-slide image inference.

`load` opens a saved session. `read_tiles` is the engine's reader, for use in your own code.
`stage` marks a part of your loop for `wsiprof run`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wsiprof.errors import InputError, ReadError
from wsiprof.named_stages import stage

if TYPE_CHECKING:
    from wsiprof.engine.api.read_tiles import read_tiles
    from wsiprof.sessions.session import Session, load

__version__ = "0.2.0"
__all__ = ["InputError", "ReadError", "Session", "__version__", "load", "read_tiles", "stage"]

# Every helper process imports this package, and none should pay for what it does not use.
_LAZY = {
    "Session": "wsiprof.sessions.session",
    "load": "wsiprof.sessions.session",
    "read_tiles": "wsiprof.engine.api.read_tiles",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'wsiprof' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)

"""`wsiprof.stage`, for loops that the hooks cannot read by themselves."""

import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import ModuleType

# The name under which `wsiprof run` loads the hooks.
_HOOKS = "_wsiprof_hooks"


def stage(name: str, tiles: int | None = None) -> AbstractContextManager[None]:
    """Time a block under `wsiprof run`. Anywhere else it does nothing.

    "loader_wait" marks waiting for input, and "forward" a model's pass over this many `tiles`.
    Any other name becomes a row of its own in the report.
    """
    hook = loaded_hook("stages")
    return hook.timed(name, tiles) if hook else nullcontext()


def loaded_hook(name: str) -> ModuleType | None:
    """One of the hooks' modules, if this process is being watched."""
    return import_module(f"{_HOOKS}.{name}") if _HOOKS in sys.modules else None

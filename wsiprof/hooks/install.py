"""Hooks a library that the script has just imported."""

from __future__ import annotations

import sys
from types import ModuleType

_had_resource = "resource" in sys.modules

from . import loaders, models, slides  # noqa: E402
from .guard import Hook  # noqa: E402
from .shared.ptrace import allow_stack_dumps  # noqa: E402

# The libraries have already imported everything else that the hooks use.
if not _had_resource:
    del sys.modules["resource"]

_INSTALLERS = {
    "torch": ((loaders.HOOK, loaders.install), (models.HOOK, models.install)),
    "torch._dynamo": ((models.HOOK, models.hide_from_dynamo),),
    "openslide": ((slides.HOOK, slides.install_openslide),),
    "tiffslide": ((slides.HOOK, slides.install_tiffslide),),
    "cucim.clara": ((slides.HOOK, slides.install_cucim),),
}
_STACKS = Hook("stack dumps")


def hook(module: ModuleType) -> None:
    for guard, install in _INSTALLERS[module.__name__]:
        guard.call(install, module)
    if "ctypes" in sys.modules:
        _STACKS.call(allow_stack_dumps)

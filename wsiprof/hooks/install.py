"""Hooks a library that the script has just imported."""

from __future__ import annotations

import atexit
import os
import sys
from types import ModuleType
from typing import Any

_had_resource = "resource" in sys.modules

from . import (  # noqa: E402
    channel,
    collector,
    files,
    loaders,
    model_load,
    models,
    onnx_models,
    queues,
    slides,
)
from .loop import LOOP  # noqa: E402

# The libraries have already imported everything else that the hooks use.
if not _had_resource:
    del sys.modules["resource"]

_INSTALLERS = {
    "torch": (
        (loaders.HOOK, loaders.install),
        (models.HOOK, models.install),
        (model_load.HOOK, model_load.install_torch),
    ),
    "torch._dynamo": ((models.HOOK, models.hide_from_dynamo),),
    "timm": ((model_load.HOOK, model_load.install_timm),),
    "transformers.modeling_utils": ((model_load.HOOK, model_load.install_transformers),),
    "safetensors.torch": ((model_load.HOOK, model_load.install_safetensors),),
    "onnxruntime": (
        (onnx_models.HOOK, onnx_models.install),
        (model_load.HOOK, model_load.install_onnxruntime),
    ),
    "openslide": ((slides.HOOK, slides.install_openslide),),
    "tiffslide": ((slides.HOOK, slides.install_tiffslide),),
    "cucim.clara": ((slides.HOOK, slides.install_cucim),),
    "tifffile": ((files.HOOK, files.install_tifffile),),
    "zarr": ((files.HOOK, files.install_zarr),),
    "pyvips": ((files.HOOK, files.install_pyvips),),
    "h5py": ((files.HOOK, files.install_h5py),),
    "PIL.Image": ((files.HOOK, files.install_pillow),),
    "PIL.ImageFile": ((files.HOOK, files.install_pillow_files),),
}


def hook(module: ModuleType) -> None:
    name = module.__name__
    installers: Any = _INSTALLERS[name]
    if os.environ.get(channel.APPLY_VARIABLE):
        from .changes.install import AROUND, INSIDE

        installers = (*INSIDE.get(name, ()), *installers, *AROUND.get(name, ()))
    for guard, install in installers:
        guard.call(install, module)


def _say_exiting() -> None:
    channel.send("exiting", t=channel.now())


collector.install()
LOOP.when_fed_by_others.append(lambda: queues.HOOK.call(queues.install))
# Handlers run in reverse, so those that the script adds from now on count as its work.
atexit.register(_say_exiting)

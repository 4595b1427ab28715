"""Python runs this at start-up. It waits for the script's own imports, and hooks those.

No module of Python's is imported until then, so the annotations are quoted.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The hooks are loaded under a name of their own, since the script may import another wsiprof.
_PACKAGE = "_wsiprof_hooks"
_LIBRARIES = (
    *("torch", "torch._dynamo", "timm", "transformers.modeling_utils", "safetensors.torch"),
    *("onnxruntime", "openslide", "tiffslide", "cucim.clara"),
    *("tifffile", "zarr", "pyvips", "h5py", "PIL.Image", "PIL.ImageFile"),
)
# For each module, the one of ours that hooks it.
_WATCHED = {"ctypes": "startup", **dict.fromkeys(_LIBRARIES, "install")}
_HERE = os.path.dirname(os.path.abspath(__file__))


class _ImportWatcher:
    """Finds nothing itself. It has the real loader say when a watched module is ready."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _WATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if getattr(spec.loader, "name", None) == name:  # A shared loader is left alone.
                    _hook_after_loading(spec.loader)
                return spec
        return None


def _hook_after_loading(loader: "Any") -> None:
    def exec_module(module: "ModuleType") -> None:
        del loader.exec_module
        loader.exec_module(module)
        _call(_WATCHED[loader.name], "hook", module)

    loader.exec_module = exec_module


def _call(module: str, function: str, *arguments: object) -> None:
    try:
        getattr(__import__(f"{_PACKAGE}.{module}", fromlist=[function]), function)(*arguments)
    except Exception:  # Even a Python too old to read the hooks must run its script.
        return


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
    package.__path__ = [os.path.dirname(_HERE)]
    sys.meta_path.insert(0, _ImportWatcher())
    _call("startup", "begin")
    # Python now finds the sitecustomize that it would have run, or as usual that there is none.
    del sys.modules[__name__]
    __import__(__name__)


if __name__ == "sitecustomize":
    _start()

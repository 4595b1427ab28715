"""Reading pixels in libraries that know files and not slides: tifffile, zarr, pyvips, h5py, Pillow.

Their time counts as reading, but they give no slide, no map and no read amplification.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from . import channel, jobs
from .guard import Hook
from .loop import LOOP

HOOK = Hook("file reads")
# These decode in threads of their own.
_POOLED = ("tifffile", "zarr", "pyvips")
_IMAGE_AXES = 3


def install_tifffile(tifffile: Any) -> None:
    _opens(tifffile.TiffFile, "__init__")
    _reads("tifffile", tifffile.TiffFile, "asarray", path=lambda file: file.filehandle.path)
    for page in (tifffile.TiffPage, tifffile.TiffFrame):
        _reads("tifffile", page, "asarray", path=lambda page: page.parent.filehandle.path)


def install_zarr(zarr: Any) -> None:
    selections = ("get_basic_selection", "get_orthogonal_selection", "get_coordinate_selection")
    _reads("zarr", zarr.Array, "__getitem__", *selections, path=_zarr_path, axes=lambda a: a.ndim)


def _zarr_path(array: Any) -> Any:
    return getattr(array.store, "root", None) or getattr(array.store, "path", None)


def install_pyvips(pyvips: Any) -> None:
    """It is lazy, and reads when the pixels are asked for."""
    _reads("pyvips", pyvips.Image, "write_to_memory", path=lambda image: image.filename)
    _reads("pyvips", pyvips.Region, "fetch")
    opener = HOOK.wrap(pyvips.Image.new_from_file, _begin_open, _end_open)
    pyvips.Image.new_from_file = staticmethod(opener)


def install_h5py(h5py: Any) -> None:
    _opens(h5py.File, "__init__")
    names = "__getitem__", "read_direct"
    _reads("h5py", h5py.Dataset, *names, path=lambda d: d.file.filename, axes=lambda d: d.ndim)


def install_pillow(image: Any) -> None:
    _opens(image, "open")


def install_pillow_files(image_file: Any) -> None:
    """An image is loaded on first use, and `load` is called again at every use."""
    _reads(
        "Pillow",
        image_file.ImageFile,
        "load",
        path=lambda image: image.filename,
        wanted=lambda image: bool(image.tile),
    )


def _opens(owner: Any, name: str) -> None:
    HOOK.patch(owner, name, _begin_open, _end_open)


def _begin_open(*_: object) -> tuple[jobs.Job, int, int] | None:
    job = jobs.current()
    if job is None or job.place != "loader" or not jobs.enter_library():
        return None
    return job, channel.now(), job.cpu_clock()


def _end_open(token: tuple[jobs.Job, int, int], *_: object) -> None:
    jobs.leave_library()
    job, began, cpu_began = token
    job.add_time(began, cpu_began)


def _reads(
    library: str,
    owner: Any,
    *names: str,
    path: Callable[[Any], Any] = lambda _: None,
    axes: Callable[[Any], int] = lambda _: _IMAGE_AXES,
    wanted: Callable[[Any], bool] = lambda _: True,
) -> None:
    def begin(args: tuple[Any, ...], _: object) -> Any:
        # Outside a loader, a table of coordinates or of features is no input of the loop.
        is_image = _safely(axes, args[0], 0) >= _IMAGE_AXES
        if not (is_image or jobs.in_loader()) or not wanted(args[0]) or not jobs.enter_library():
            return None
        if library in _POOLED:
            jobs.POOLED.add(library)
        job = jobs.reading(library, library in _POOLED)
        if is_image and job.file is None:
            job.file = library, _as_text(_safely(path, args[0], None))
        return job, is_image, channel.now(), job.cpu_clock()

    for name in names:
        HOOK.patch(owner, name, begin, _end_read)


def _safely(ask: Callable[[Any], Any], source: Any, otherwise: Any) -> Any:
    """A file that is closed is for the library to complain of."""
    try:
        return ask(source)
    except (AttributeError, ValueError, RuntimeError):
        return otherwise


def _as_text(path: Any) -> str | None:
    is_path = path and isinstance(path, (str, bytes, os.PathLike))
    return jobs.path_text(path) if is_path else None


def _end_read(token: Any, _: object, error: BaseException | None) -> None:
    jobs.leave_library()
    job, is_image, began, cpu_began = token
    job.add_time(began, cpu_began)
    if is_image and error is None:
        job.reads += 1
        if job.place != "loader":
            LOOP.note_input()
    job.end_if_due()

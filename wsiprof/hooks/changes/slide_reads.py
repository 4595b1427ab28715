"""OpenSlide's cache, and serving its `read_region` from wsiprof's decoder."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import weakref
from typing import Any

from .. import layouts
from ..guard import hide_frame
from ..shared.decode_model import LARGE_CACHE, OPENSLIDE_DEFAULT_CACHE
from . import request, room

CACHE, READER = request.Change("openslide_cache"), request.Change("reader")
_SERVER = "wsiprof.engine.api.served_regions"
_IS_WANTED = request.SAFE or bool(request.asked("reader"))
_MIB = 1 << 20
# Tiles come in rows or in columns, and may lie across two of the blocks'.
_ROWS_OF_BLOCKS = 3
# Scripts often start this many workers, however few the cores.
_USUAL_WORKERS = 8
_served: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_caches: dict[int, Any] = {}
_server: list[Any] = []


def load_server() -> None:
    """It imports numpy, so it waits until the script has had its chance to set numpy up."""
    if _server or not (_IS_WANTED and "openslide" in sys.modules):
        return
    try:
        _server.append(importlib.import_module(_SERVER))
    except ImportError as error:
        READER.on = False
        lack = f"wsiprof is not installed in the job's environment, or is too old ({error})"
        request.declined("reader", lack[:300])


def install_reader(openslide: Any) -> None:
    if not _IS_WANTED:
        return
    original = openslide.OpenSlide.read_region

    @functools.wraps(original)
    def read_region(slide: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            region = READER.call(_serve, original, slide, args, kwargs)
            return original(slide, *args, **kwargs) if region is None else region
        except BaseException as error:
            hide_frame(error)
            raise

    openslide.OpenSlide.read_region = read_region


def install_cache(openslide: Any) -> None:
    if not (_IS_WANTED or request.asked("openslide_cache")):
        return
    kind = openslide.OpenSlide

    def opened(arguments: tuple[Any, ...], _: object, error: BaseException | None) -> None:
        if error is None:
            slide = arguments[0]
            capacity = int(request.asked("openslide_cache") or _suitable_capacity(slide))
            READER.call(_prepare_serving, slide, capacity)
            CACHE.call(_enlarge_cache, openslide, slide, capacity)

    # Either of the two may fail and leave the other on.
    both = request.Change("openslide_cache", "reader")
    both.patch(kind, "__init__", lambda arguments, _: arguments, opened)
    if hasattr(kind, "set_cache"):
        both.patch(kind, "set_cache", _note_own_cache, None)


def _note_own_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    slide, cache = (*args, *kwargs.values())
    if cache not in _caches.values():
        request.declined("openslide_cache", "the job then sets a cache of its own")
        if served := _served.get(slide):
            served.capacity = getattr(cache, "_capacity", served.capacity)


def _prepare_serving(slide: Any, capacity: int) -> None:
    load_server()
    if _server:
        _served[slide] = _server[0].ServedSlide(slide, os.fsdecode(slide._filename), capacity)


def _suitable_capacity(slide: Any) -> int:
    layout = layouts.from_properties(slide, 0, "openslide")
    wanted = _ROWS_OF_BLOCKS * max(layout.size) * max(layout.block or (256,)) * 4
    # In powers of two, so that a cohort's slides share a few caches.
    wanted, most = 1 << wanted.bit_length(), 1 << _most_for_a_cache().bit_length() >> 1
    return max(OPENSLIDE_DEFAULT_CACHE, min(wanted, most, LARGE_CACHE))


@functools.cache
def _most_for_a_cache() -> int:
    """A quarter of the memory, between the workers."""
    free = room.measure()
    workers = int(request.asked("num_workers") or max(free.cores, _USUAL_WORKERS))
    return free.memory // 4 // max(1, workers)


def _enlarge_cache(openslide: Any, slide: Any, capacity: int) -> None:
    if capacity == OPENSLIDE_DEFAULT_CACHE and not request.asked("openslide_cache"):
        request.declined("openslide_cache", "its own suits the slide, or memory is short")
        return
    if capacity not in _caches:
        _caches.clear()
        _caches[capacity] = openslide.OpenSlideCache(capacity)
    slide.set_cache(_caches[capacity])
    request.applied("openslide_cache", f"{capacity / _MIB:g}MiB")


def _serve(original: Any, slide: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None for a read that is left to OpenSlide."""
    if (served := _served.get(slide)) is None:
        return None
    try:
        region = served.read(functools.partial(original, slide), *args, **kwargs)
    except _server[0].LeftToOpenSlide as refusal:
        if refusal.args:
            request.declined("reader", f"some reads are left to OpenSlide, as {refusal}")
        return None
    request.applied("reader", "blocks")
    return region

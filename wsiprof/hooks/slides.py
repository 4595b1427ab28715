"""Opening and reading slides, in OpenSlide, tiffslide and cuCIM."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from . import channel, jobs, layouts
from .guard import Hook
from .loop import LOOP
from .shared.decode_model import LARGE_CACHE, MAP_CELLS, OPENSLIDE_DEFAULT_CACHE, BlockCache

HOOK = Hook("slide reads")
# A read of this much of a level is a thumbnail or a tissue mask, not a tile.
_OVERVIEW = 0.5
_MAX_LAYOUTS = 1000

Arguments = tuple[Any, ...]
Region = tuple[Sequence[Sequence[int]], int, Sequence[int]]


class _Handle:
    def __init__(self, path: str, library: str) -> None:
        self.path = path
        self.library = library
        self.cache_bytes = OPENSLIDE_DEFAULT_CACHE if library == "openslide" else None
        self.caches: dict[int, list[BlockCache]] = {}


_handles: weakref.WeakKeyDictionary[Any, _Handle] = weakref.WeakKeyDictionary()
_layouts: dict[tuple[str, int], layouts.Layout] = {}
_told: set[tuple[str, int]] = set()
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(HOOK.call, jobs.end_loose_reads)


def install_openslide(openslide: ModuleType) -> None:
    _install(openslide.OpenSlide, "openslide", _region)
    if hasattr(openslide.OpenSlide, "set_cache"):
        HOOK.patch(openslide.OpenSlide, "set_cache", _set_cache, None)


def install_tiffslide(tiffslide: ModuleType) -> None:
    _install(tiffslide.TiffSlide, "tiffslide", _region)


def install_cucim(clara: ModuleType) -> None:
    _install(clara.CuImage, "cucim", _cucim_region)
    # A read of many locations returns at once, and its regions are waited for one by one.
    HOOK.patch(
        sys.modules["cucim.clara._cucim"].CuImageIterator, "__next__", _begin_read, _end_more
    )


def _install(slide: type, library: str, region: Callable[..., Region | None]) -> None:
    HOOK.patch(slide, "__init__", partial(_begin_open, library), _end_open)
    HOOK.patch(slide, "read_region", _begin_read, partial(_end_read, library, region))


def _region(location: Any = None, level: Any = 0, size: Any = None, **_: Any) -> Region | None:
    return [location], level, size


def _cucim_region(
    location: Any = (), size: Any = (), level: Any = 0, *_: Any, **__: Any
) -> Region | None:
    # A generator would be used up by looking at it.
    if not (hasattr(location, "__len__") and len(location) and len(size)):
        return None
    if hasattr(location[0], "__len__"):
        return location, level, size
    return list(zip(location[::2], location[1::2])), level, size


def _begin_open(library: str, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if not jobs.enter_library():
        return None
    source = next(iter([*args[1:], *kwargs.values()]), None)
    named = isinstance(source, (str, bytes, os.PathLike))
    if library != "openslide":
        jobs.POOLED.add(library)
    job, handle = (
        jobs.current(),
        _Handle(jobs.path_text(source) if named else "an open file", library),
    )
    return args[0], handle, job, channel.now(), job.cpu_clock() if job else 0


def _end_open(token: Any, _: object, error: BaseException | None) -> None:
    jobs.leave_library()
    slide, handle, job, began, cpu_began = token
    if error:
        return
    _handles[slide] = handle
    if job and job.place == "loader":
        job.add_time(began, cpu_began, opening=True)
    (channel.queue if job else channel.send)("open", t=channel.now(), start=began, path=handle.path)


def _set_cache(args: Arguments, kwargs: dict[str, Any]) -> None:
    slide, cache = (*args, *kwargs.values())
    if (handle := _handles.get(slide)) and hasattr(cache, "_capacity"):
        handle.cache_bytes, handle.caches = int(cache._capacity), {}


def _begin_read(args: Arguments, kwargs: dict[str, Any]) -> Any:
    if not jobs.enter_library():
        return None
    handle = _handles.get(args[0]) if hasattr(args[0], "read_region") else None
    job = jobs.reading(handle and handle.path, handle is None or handle.library != "openslide")
    return args, kwargs, job, channel.now(), job.cpu_clock()


def _end_read(library: str, region: Any, token: Any, _: object, error: Any) -> None:
    jobs.leave_library()
    args, kwargs, job, began, cpu_began = token
    # The arguments are looked at only once the library has accepted them.
    if error is None and (wanted := region(*args[1:], **kwargs)):
        slide, (places, level, size) = args[0], wanted
        series = slide, int(level), int(size[0]), int(size[1])
        if series == job.series:
            job.places.append((places, job.add_time(began, cpu_began)))
            return
        job.end_series()
        handle = _handles.get(slide) or _handles.setdefault(slide, _Handle("unnamed", library))
        if layout := _tile_layout(job, handle, *series):
            count = partial(_count, job, handle, layout, *series[1:])
            count([(places, job.add_time(began, cpu_began))])
            if job.place == "loader":
                job.series, job.count_places = series, partial(HOOK.call, count)
            else:
                LOOP.note_input()
    if job.reads or job.place == "loader":
        job.end_if_due()
    else:
        job.end(0)


def _end_more(token: Any, *_: object) -> None:
    jobs.leave_library()
    job, began, cpu_began = token[2:]
    job.add_time(began, cpu_began)
    job.end_if_due()


def _layout(slide: Any, handle: _Handle, level: int) -> layouts.Layout:
    if (handle.path, level) not in _layouts:
        if len(_layouts) > _MAX_LAYOUTS:
            _layouts.clear()
        _layouts[handle.path, level] = (
            layouts.from_cucim(slide, level)
            if handle.library == "cucim"
            else layouts.from_properties(slide, level, handle.library)
        )
    return _layouts[handle.path, level]


def _tile_layout(
    job: jobs.Job, handle: _Handle, slide: Any, level: int, width: int, height: int
) -> layouts.Layout | None:
    """The level's layout, unless the read was not for tiles."""
    try:
        layout = _layout(slide, handle, level)
    except IndexError:  # OpenSlide answers for a level that does not exist, with a blank.
        return None
    if (handle.path, level) not in _told:
        _told.add((handle.path, level))
        reading = {"level": level, "read_size": width, "cache_bytes": handle.cache_bytes}
        facts = {"path": handle.path, "library": handle.library, **reading, **layout._asdict()}
        channel.queue("slide", t=channel.now(), **facts)
    is_overview = width * height >= _OVERVIEW * layout.size[0] * layout.size[1]
    return None if is_overview and job.place != "loader" else layout


def _count(
    job: jobs.Job,
    handle: _Handle,
    layout: layouts.Layout,
    level: int,
    width: int,
    height: int,
    calls: list[tuple[Any, int]],
) -> None:
    """Each call is the places that it read, and the time that it took."""
    if layout.block and level not in handle.caches:
        sizes = (handle.cache_bytes or 0, LARGE_CACHE)
        handle.caches[level] = [BlockCache(layout.size, layout.block, each) for each in sizes]
    reads = job.slides.setdefault((handle.path, level), jobs.SlideReads(width))
    for place, cost in ((place, ns // len(places)) for places, ns in calls for place in places):
        x, y = int(place[0]), int(place[1])
        job.first = job.first or (x, y)
        job.reads += 1
        reads.count += 1
        job.pixels_covered += width * height
        if 0 <= x < layout.width and 0 <= y < layout.height:
            row, column = y * MAP_CELLS // layout.height, x * MAP_CELLS // layout.width
            reads.cells[row * MAP_CELLS + column] = cost
        if layout.block:
            area = int(x / layout.downsample), int(y / layout.downsample), width, height
            with _lock:  # Threads may share a slide.
                decoded, if_cached = (cache.pixels_decoded(*area) for cache in handle.caches[level])
            job.pixels_decoded = (job.pixels_decoded or 0) + decoded
            job.pixels_if_cached = (job.pixels_if_cached or 0) + if_cached

import multiprocessing
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tifffile
import torch

import wsiprof
from wsiprof.engine.api import idle_workers

from support import corrupt_block, is_alive, openslide_tiles, stained, wait_for, write_slide


@pytest.fixture(autouse=True)
def _no_kept_workers():
    yield
    idle_workers.IDLE_WORKERS.close()


@pytest.mark.parametrize("workers", [None, 2])
def test_every_tile_comes_once_and_may_be_kept(slide, workers):
    coords = np.random.default_rng(0).integers(-50, 1500, (200, 2))
    kept = list(wsiprof.read_tiles(slide, coords, 64, batch_size=8, workers=workers))
    indices, tiles = (torch.cat(parts) for parts in zip(*kept, strict=True))
    assert sorted(indices.tolist()) == list(range(200))
    assert tiles.dtype == torch.uint8
    assert np.array_equal(tiles.numpy(), openslide_tiles(slide, coords[indices], 64))


def test_stopping_early_ends_the_workers(slide):
    before = set(psutil.Process().children())
    batches = wsiprof.read_tiles(slide, [(x, 0) for x in range(1800)], 64, batch_size=8, workers=2)
    next(batches)
    assert len(set(psutil.Process().children()) - before) == 2
    batches.close()
    assert set(psutil.Process().children()) <= before


def test_no_coordinates_give_no_batches(slide):
    assert list(wsiprof.read_tiles(slide, [], 64)) == []


@pytest.mark.parametrize(
    ("coords", "options", "message"),
    [
        ([1, 2, 3], {}, "coords must be"),
        ([(1, 2), (3,)], {}, "coords must be"),
        ([(np.nan, 0)], {}, "coords must be"),
        ([(0, 0)], {"level": 7}, "no level 7"),
        ([(0, 0)], {"workers": -1}, "workers must be"),
        ([(0, 0)], {"batch_size": 0}, "batch_size must be"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(slide, coords, options, message):
    with pytest.raises(wsiprof.InputError, match=message):
        wsiprof.read_tiles(slide, coords, 64, **options)


def test_a_damaged_block_raises_and_names_the_tile(tmp_path):
    path = write_slide(tmp_path / "bad.tiff", stained(128, 64), block=64)
    corrupt_block(path, 1)
    with pytest.raises(wsiprof.ReadError, match="row 1 of coords"):
        list(wsiprof.read_tiles(path, [(0, 0), (64, 0)], 64))


def test_the_fallback_to_openslide_is_announced(tmp_path):
    path = tmp_path / "deep.tiff"
    tifffile.imwrite(path, stained(128, 128) * np.uint16(257), tile=(64, 64))
    with pytest.warns(UserWarning, match="OpenSlide reads deep.tiff"):
        ((_, tiles),) = wsiprof.read_tiles(path, [(5, 5)], 64, workers=0)
    assert np.array_equal(tiles.numpy(), openslide_tiles(path, [(5, 5)], 64))


def workers_after(*arguments, **options):
    """The tiles in order, and this process's children once they have been read."""
    indices, tiles = map(torch.cat, zip(*wsiprof.read_tiles(*arguments, **options), strict=True))
    return tiles[indices.argsort()].numpy(), set(psutil.Process().children())


def test_the_next_call_uses_the_same_workers_wherever_it_is_made(slide, tmp_path, monkeypatch):
    coords, others = [(x, x) for x in range(0, 1400, 50)], set(psutil.Process().children())
    _, first = workers_after(slide, coords, 64, workers=2)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    for seed in range(2):  # The second slide replaces the first under one name.
        write_slide("b.tiff", stained(1500, 1500, seed))
        tiles, second = workers_after("b.tiff", coords, 48, workers=2)
        assert np.array_equal(tiles, openslide_tiles("b.tiff", coords, 48))
        assert second == first
    assert len(first - others) == 2

    (victim, _) = first - others
    victim.kill()
    wait_for(lambda: not is_alive(victim))
    monkeypatch.setattr(idle_workers, "LINGER_SECONDS", 0.1)
    assert np.array_equal(workers_after("b.tiff", coords, 48, workers=2)[0], tiles)
    wait_for(lambda: set(psutil.Process().children()) <= others)


def test_overlapping_calls_and_forked_children_share_no_workers(slide):
    coords = [(x, x) for x in range(0, 1400, 50)]
    expected, _ = workers_after(slide, coords, 64, workers=1)

    def read_all():
        assert np.array_equal(workers_after(slide, coords, 64, workers=1)[0], expected)

    child = multiprocessing.get_context("fork").Process(
        target=lambda: (torch.set_num_threads(1), read_all())
    )
    child.start()
    for rows, tiles in wsiprof.read_tiles(slide, coords, 64, batch_size=16, workers=1):
        read_all()
        assert np.array_equal(tiles, expected[rows])
    child.join(60)
    assert child.exitcode == 0


def test_any_view_of_a_batch_keeps_its_memory_from_being_used_again(slide):
    coords, views, addresses = [(x, x) for x in range(0, 1280, 20)], [], set()
    for number, (rows, tiles) in enumerate(wsiprof.read_tiles(slide, coords, 32, batch_size=4)):
        addresses.add(tiles.data_ptr())
        if number % 4 == 0:
            views.append((rows[1], tiles[1] if number % 8 else tiles.numpy()[1]))
    assert len(addresses) <= len(views) + 2
    for row, view in views:
        assert np.array_equal(view, openslide_tiles(slide, [coords[row]], 32)[0])


def test_a_thread_may_read_after_the_main_thread_has_ended(slide):
    program = f"""
import threading, wsiprof
read_tiles = wsiprof.read_tiles
def read():
    threading.main_thread().join()
    print(len(list(read_tiles({str(slide)!r}, [(0, 0), (900, 900)], 64, workers=1))))
threading.Thread(target=read).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"1\n"

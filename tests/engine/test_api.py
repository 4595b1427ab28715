import numpy as np
import psutil
import pytest
import torch

import wsiprof

from support import corrupt_block, openslide_tiles, stained, write_slide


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
    path = write_slide(tmp_path / "grey.tiff", stained(128, 128)[..., 0], compression="zlib")
    with pytest.warns(UserWarning, match="OpenSlide reads grey.tiff"):
        ((_, tiles),) = wsiprof.read_tiles(path, [(5, 5)], 64, workers=0)
    assert np.array_equal(tiles.numpy(), openslide_tiles(path, [(5, 5)], 64))

"""Coordinates that are counted from another corner, or in another unit."""

from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from wsiprof import InputError
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.tiling.coords.coordinates import Coordinates
from wsiprof.engine.tiling.coords.frame import check_corner

from support import stained
from vendor_slides import write_mrxs


def grid(across, down):
    return np.array([(x, y) for y in down for x in across])


def npy(points):
    np.save("c.npy", points)
    return "c.npy"


def test_tiles_counted_from_the_scanned_corner_fail_with_its_offset(prepare):
    path = write_mrxs("m.mrxs", stained(512, 512), offset=(1280, 768))
    points = grid(range(0, 500, 100), range(0, 500, 100))
    with pytest.raises(InputError, match=r"100% of .* add 1280 to each x and 768 to each y"):
        prepare(path, coords=npy(points))
    with pytest.raises(InputError, match=r"no tile .* touches the scanned area"):
        prepare(path, coords=npy(points + np.array([0, 1400])))
    overhanging = grid(range(1181, 1800, 100), range(669, 1300, 100))
    whole_frame = grid(range(0, 2000, 100), range(0, 2000, 100))
    for right in (overhanging, whole_frame):
        assert np.array_equal(prepare(path, coords=npy(right)).coords, right)


def test_a_small_offset_shows_where_tiles_fall_between_the_scanned_parts(prepare):
    pixels = np.dstack([stained(1024, 256), np.full((256, 1024), 255, np.uint8)])
    pixels[:, 128:512, 3] = pixels[:, 640:896, 3] = 0
    path = write_mrxs("m.mrxs", pixels, offset=(128, 0))
    points = grid([512, 520, 896, 900], [0, 100])
    with pytest.raises(InputError, match="add 128 to each x and 0 to each y"):
        prepare(path, coords=npy(points))
    assert prepare(path, coords=npy(points + np.array([128, 0]))).facts.tiles == 8


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"unit": "um", "tile_size_um": 256.0, "tile_size_px": 224}, "in micrometres"),
        ({"unit": "um", "tile_size": 256.0}, "in micrometres"),
        ({}, "as STAMP's files are"),
    ],
)
def test_stamps_coordinates_are_never_taken_for_pixels(prepare, attributes, message):
    with h5py.File("c.h5", "w") as file:
        file["coords"], file["feats"] = np.float32([[0, 256], [256, 256]]), np.ones((2, 4), "f2")
        file.attrs.update(attributes)
    with pytest.raises(InputError, match=message):
        prepare(coords="c.h5", tile_size=100, level=0)


@pytest.mark.parametrize(
    ("level", "downsample", "shrink", "factor"),
    [(0, 1.0, 1, 1), (0, 1.0, 2, 2), (1, 4.0003, 1, 4), (1, 3.9997, 2, 6)],
)
def test_the_older_clams_positions_are_brought_to_level_0(
    prepare, level, downsample, shrink, factor
):
    points, size = np.array([[1200, 600], [24, 840]]), np.array([2000, 1500]) // 4**level
    with h5py.File("c.h5", "w") as file:
        file["coords"], file["imgs"] = points // factor, np.zeros((2, 32, 32, 3), np.uint8)
        file["imgs"].attrs.update(patch_level=level, wsi_name="tissue", level_dim=size)
        file["imgs"].attrs.update(downsample=[downsample] * 2, downsampled_level_dim=size // shrink)
    for flags in ({}, {"tile_size": 32, "level": level}):
        prepared = prepare(coords="c.h5", **flags)
        assert np.array_equal(prepared.coords, points)
        assert (prepared.facts.level, prepared.facts.read_size) == (level, 32 * shrink)
    with h5py.File("c.h5", "a") as file:
        del file["imgs"].attrs["downsample"]
    with pytest.raises(InputError, match="unit of its coords is unknown"):
        prepare(coords="c.h5", tile_size=32, level=level)


@pytest.mark.parametrize(
    ("step", "flags", "message"),
    [
        (100, {"level": 1}, "pixels of a coarser level; multiply x and y by 4,"),
        (100, {"mpp": 1.0}, "multiply x and y by 2,"),
        (50, {"level": 0}, "micrometres; multiply x and y by 2,"),
    ],
)
def test_scaled_positions_that_state_no_unit_are_told_by_their_spacing(
    prepare, step, flags, message
):
    points = grid(range(0, 4 * step, step), range(0, 3 * step, step))
    with pytest.raises(InputError, match=message):
        prepare(coords=npy(points), **flags)
    assert prepare(coords="c.npy", overlap=0.5, **flags).notices == []
    # Scaled up, these would lie outside the slide, so they do overlap.
    assert prepare(coords=npy(points + 1000), **flags).facts.tiles == 12


def test_a_linked_mrxs_is_checked_too():
    header = read_header(write_mrxs("store/m.mrxs", stained(512, 128), offset=(256, 0)))
    Path("m.mrxs").symlink_to("store/m.mrxs")
    found = Coordinates("c.npy", grid(range(0, 500, 100), [0]))
    with pytest.raises(InputError, match=r"40% .* add 256"):
        check_corner(found, replace(header, path="m.mrxs"), 100)

"""A staged copy lies alone in its folder, and must be matched as its original would be."""

from pathlib import Path

import h5py
import pytest

from wsiprof.errors import InputError
from wsiprof.record.engine.staging import staged

from support import stained, write_slide


def test_a_neighbours_coordinates_are_still_refused(prepare, tmp_path):
    ours = write_slide(tmp_path / "a.tiff", stained(512, 512))
    write_slide(tmp_path / "b.tiff", stained(512, 512)[::-1].copy())
    with h5py.File("b.h5", "w") as file:
        file["coords"] = [(0, 0)]
        file["coords"].attrs.update(name="b", patch_level=0, patch_size=100, level_dim=(512, 512))
    with staged([str(ours)], ".") as ((copy,), _), pytest.raises(InputError, match="slide 'b'"):
        prepare(copy, coords="b.h5")


def test_a_slide_does_not_become_its_own_mask(prepare, slide):
    with staged([str(slide)], ".") as ((copy,), _), pytest.raises(InputError, match="no mask"):
        prepare(copy, mask=str(slide.parent))


def test_a_missing_slide_keeps_its_own_path(slide):
    with staged([str(slide), "gone.svs"], ".") as ((copy, gone), _):
        assert Path(copy).read_bytes() == slide.read_bytes()
        assert (copy != str(slide), gone) == (True, "gone.svs")

"""What `--apply reader=blocks` serves is OpenSlide's very bytes, or is left to OpenSlide."""

import os

import openslide
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsiprof.engine.api.served_regions import LeftToOpenSlide, ServedSlide
from wsiprof.probes.job_usage import open_files

from support import corrupt_block, shared_slide, stained, write_slide

KINDS = {
    "subsampled": {},
    "whole colour": {"subsampling": (1, 1)},
    "RGB": {"compressionargs": {"outcolorspace": "rgb"}},
    "oblong": {"block": (512, 128)},
}


def serve(path, capacity=1 << 20):
    slide = openslide.OpenSlide(path)
    served = ServedSlide(slide, str(path), capacity)
    return slide, lambda *arguments: served.read(slide.read_region, *arguments)


@pytest.fixture(scope="module", params=[*KINDS, "a scanner's"])
def opened(request, tmp_path_factory):
    if request.param not in KINDS:
        return serve(shared_slide("CMU-1-Small-Region.svs"))
    path = tmp_path_factory.mktemp("served") / "a.tiff"
    return serve(write_slide(path, stained(1000, 760), downsamples=(1, 4), **KINDS[request.param]))


@given(
    st.tuples(*[st.integers(0, 800)] * 2), st.integers(0, 1), st.tuples(*[st.integers(1, 600)] * 2)
)
def test_any_region_at_whole_pixels_is_openslides_own(opened, corner, level, size):
    slide, read = opened
    arguments = (4 * corner[0] + 1 - level, 4 * corner[1]), level % slide.level_count, size
    ours, theirs = read(*arguments), slide.read_region(*arguments)
    assert (ours.mode, ours.size, ours.info) == (theirs.mode, theirs.size, theirs.info)
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    "arguments",
    [
        ((1, 0), 1, (8, 8)),
        ((-1, 0), 0, (8, 8)),
        ((0, 0), -1, (8, 8)),
        ((0, 0), 2, (8, 8)),
        ((0, 0), 0, (0, 8)),
        ((0.5, 0), 0, (8, 8)),
        ((0, 0), 0),
    ],
)
def test_other_reads_are_left_to_openslide(slide, arguments):
    with pytest.raises(LeftToOpenSlide):
        serve(slide)[1](*arguments)


def test_so_are_other_codecs_damaged_blocks_and_closed_slides(tmp_path, slide):
    deflated = write_slide(tmp_path / "a.tiff", stained(512, 512), compression="zlib")
    corrupt_block(damaged := write_slide(tmp_path / "b.tiff", stained(512, 512)), 0)
    readers = [serve(path) for path in (deflated, damaged, slide)]
    readers[-1][0].close()
    for _, read in readers:
        with pytest.raises(LeftToOpenSlide):
            read((0, 0), 0, (64, 64))


def test_no_file_stays_open(tmp_path):
    slide = write_slide(tmp_path / "a.tiff", stained(512, 512))
    serve(slide)[1]((0, 0), 0, (64, 64))
    assert str(slide) not in open_files(os.getpid())


def test_drawing_on_a_region_spoils_no_later_one(slide):
    opened, read = serve(slide)
    read((0, 0), 0, (256, 256)).paste("black", (0, 0, 99, 99))
    assert read((0, 0), 0, (256, 256)) == opened.read_region((0, 0), 0, (256, 256))

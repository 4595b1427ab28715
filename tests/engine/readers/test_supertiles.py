import numpy as np
import pytest

from wsiprof.engine.loading import budget
from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.engine.planning.samples import Access
from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.supertiles import supertile_shape, with_supertiles
from wsiprof.engine.slides.header import Level
from wsiprof.engine.slides.open import read_header
from wsiprof.settings import Settings
from wsiprof.units import GIB, MIB

from support import stained, write_slide
from vendor_slides import write_mrxs


def test_they_are_the_default_only_where_openslide_must_read():
    path = write_mrxs("m.mrxs", stained(256, 256))

    def planned(**settings):
        slide = prepare_slide(SlideRequest(0, path, Settings(**settings), 32, 64, 8, None))
        source = slide.plan.job(0).source
        return slide.facts.supertile, source.singly, slide.facts.coords_sha256

    tiles = planned()[2]
    assert planned() == (8, True, tiles)
    assert planned(reader="openslide") == (1, False, tiles)
    assert planned(supertile=2) == (2, False, tiles)


@pytest.mark.parametrize("resamples", [False, True])
def test_they_give_the_pixels_of_single_reads_where_openslide_blends(resamples):
    path = write_slide("a.tiff", stained(500, 400), 64, downsamples=(1, 3))
    level = read_header(path).levels[1]
    coords = level.to_level0(np.mgrid[-5:170:16, -5:140:16].reshape(2, -1).T)
    source = Source(path, level, 16, resamples=resamples)
    assert level.is_resampled
    plain, grouped = (Access(each, None, None) for each in (source, with_supertiles(source)))
    assert np.array_equal(grouped.read(coords)[0], plain.read(coords)[0])


@pytest.mark.parametrize(
    ("block", "shape", "cache"),
    [
        (None, (8, 8), None),
        ((256, 256), (8, 8), None),
        ((4096, 8), (64, 1), None),
        ((2048, 2048), (8, 8), 64 * MIB),
        ((8192, 8192), (8, 8), 256 * MIB),
    ],
)
def test_their_shape_and_cache_suit_the_blocks_and_the_memory(monkeypatch, block, shape, cache):
    source = with_supertiles(Source("a", Level(0, 65536, 65536, 1.0, block), 224))
    assert (supertile_shape(source), source.cache_bytes) == (shape, cache)
    monkeypatch.setattr(budget, "usable_memory", lambda: 128 * GIB)
    share = budget.divide_memory(16, None, 35_000, 224, 256, adjustable=True, cache=cache)
    assert share.ring_bytes + share.workers * (cache or 32 * MIB) < 1.75 * GIB

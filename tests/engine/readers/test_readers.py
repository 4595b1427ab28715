import os
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from wsiprof.engine.loading.loader import Loader
from wsiprof.engine.loading.pool import start_pool
from wsiprof.engine.loading.ring import Ring, batch_bytes
from wsiprof.engine.readers.choose import verified_block_index
from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.plan import plan_reads
from wsiprof.engine.readers.regions import DecodeModel
from wsiprof.engine.slides.blocks import BlockFormat, BlockIndex, UnsupportedLayoutError
from wsiprof.engine.slides.header import Level
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.slides.tiff import index as tiff
from wsiprof.events import RunClock, WorkerBatch

from support import corrupt_block, openslide_tiles, shared_slide, stained, write_slide
from tiff_kinds import HEIGHT, OPENSLIDE_KINDS, WIDTH, write_kind


def read(path, coords, size, reader, *, level=0, batch=4, buffers=64, workers=0, **options):
    """Each tile's pixels, the rows that failed, and the workers' events."""
    header = read_header(str(path))
    level = header.level(level)
    origins = level.snap(np.asarray(coords))
    index = verified_block_index(header, level) if reader == "blocks" else None
    source = Source(header.path, level, size, index.format if index else None, **options)
    plan = plan_reads(source, index, origins, batch_size=batch, buffers=buffers, workers=workers)
    tiles, failed, seen, events = np.zeros((len(coords), size, size, 3), np.uint8), set(), [], []
    with closing(Ring.create(buffers * batch_bytes(batch, size))) as ring:
        pool = start_pool(workers, ring, RunClock(), events.append)
        with closing(Loader(ring, pool, 2, events.append)) as loader:
            loader.add(0, plan)
            while not loader.empty:
                loader.pump(0.001)
                while taken := loader.take():
                    tiles[taken.indices] = taken.pixels
                    failed |= set(taken.indices[list(taken.failed)].tolist())
                    seen += taken.indices.tolist()
                    loader.release(taken)
    assert sorted(seen) == list(range(len(coords)))
    return tiles, failed, [event for event in events if isinstance(event, WorkerBatch)]


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Each block size and kind of file is written when it is first wanted."""
    folder = tmp_path_factory.mktemp("layouts")
    return cache(lambda kind, block: write_kind(folder / f"{kind} {block}.tiff", kind, tile=block))


@pytest.mark.parametrize("kind", OPENSLIDE_KINDS)
@settings(max_examples=6)
@given(
    block=st.tuples(*[st.sampled_from([16, 32, 48, 80, 256])] * 2),
    coords=st.lists(
        st.tuples(st.integers(-80, WIDTH + 40), st.integers(-80, HEIGHT + 40)), max_size=20
    ),
    size=st.integers(1, 70),
    batch=st.integers(1, 9),
    buffers=st.integers(1, 12),
    supertile=st.integers(1, 4),
)
def test_any_coordinates_give_openslides_pixels(
    layouts, kind, block, coords, size, batch, buffers, supertile
):
    if kind == "raw":  # OpenSlide fails on raw blocks that are not whole kibibytes.
        block = (2 * block[0], 2 * block[1])
    path, limits = layouts(kind, block), {"batch": batch, "buffers": buffers}
    coords = [*coords, (WIDTH - size // 2 - 1, HEIGHT - size // 2 - 1)]
    expected = openslide_tiles(path, coords, size)
    by_blocks = read(path, coords, size, "blocks", **limits)[0].astype(int)
    assert np.abs(by_blocks - expected).max() <= (kind == "aperio j2k ycbcr")
    by_regions = read(path, coords, size, "openslide", supertile=supertile, **limits)[0]
    assert np.array_equal(by_regions, expected)


@pytest.mark.parametrize("workers", [0, 3])
def test_each_block_is_decoded_once_whatever_the_order(slide, workers):
    coords = np.random.default_rng(0).integers(0, (1900, 1400), (300, 2))
    tiles, _, jobs = read(slide, coords, 100, "blocks", batch=16, workers=workers)
    touched = {
        ((x + a) // 256, (y + b) // 256) for x, y in coords for a in (0, 99) for b in (0, 99)
    }
    assert sum(job.pixels_decoded for job in jobs) == len(touched) * 256**2
    assert sum(job.pixels_covered for job in jobs) == 300 * 100**2
    assert np.array_equal(tiles, openslide_tiles(slide, coords, 100))


def test_open_batches_do_not_grow_with_a_row_of_large_blocks():

    level = Level(0, 40 * 4096, 3 * 4096, 1.0, (4096, 4096))
    index = BlockIndex(BlockFormat("jpeg", True, None), *np.ones((2, 3, 40), np.int64))
    origins = np.mgrid[: level.width - 224 : 224, : level.height - 224 : 224].reshape(2, -1).T
    source = Source("", level, 224, index.format)
    plan = plan_reads(source, index, origins, batch_size=256, buffers=34, workers=8)
    assert plan.blocks_decoded == 120
    assert plan.peak_open_batches <= 8  # A row of these blocks holds 52 batches.


@pytest.mark.parametrize("reader", ["blocks", "openslide"])
def test_origins_snap_to_the_read_levels_grid(slide, reader):
    tiles = read(slide, [(401, 203), (402, 198)], 64, reader, level=1)[0]
    assert np.array_equal(tiles, openslide_tiles(slide, [(400, 204), (404, 200)], 64, level=1))


@pytest.mark.parametrize("reader", ["blocks", "openslide"])
def test_blocks_with_no_data_are_white(tmp_path, reader):
    pixels = stained(64, 64)
    tifffile.imwrite(
        tmp_path / "sparse.tiff",
        iter([pixels, None]),
        shape=(64, 128, 3),
        dtype="uint8",
        tile=(64, 64),
        compression="zlib",
    )
    (tile,) = read(tmp_path / "sparse.tiff", [(32, 0)], 64, reader)[0]
    assert np.array_equal(tile[:, :32], pixels[:, 32:])
    assert (tile[:, 32:] == 255).all()


@pytest.mark.parametrize(("reader", "options"), [("blocks", {}), ("openslide", {"supertile": 4})])
def test_a_corrupt_block_fails_only_the_tiles_that_touch_it(tmp_path, reader, options):
    path = write_slide(tmp_path / "bad.tiff", stained(256, 64), block=64)
    coords = [(0, 0), (40, 0), (64, 0), (128, 0), (192, 0)]
    expected = openslide_tiles(path, coords, 32)
    corrupt_block(path, 1)
    tiles, failed, _ = read(path, coords, 32, reader, **options)
    assert failed == {1, 2}
    assert np.array_equal(tiles[[0, 3, 4]], expected[[0, 3, 4]])


def test_blocks_is_refused_where_its_pixels_differ_from_openslides(tmp_path, monkeypatch):
    path = write_kind(tmp_path / "a.tiff", "jpeg", tile=(64, 64))
    header = read_header(str(path))
    monkeypatch.setattr(tiff, "is_ycbcr", lambda page: False)  # As if OpenSlide changed.
    with pytest.raises(UnsupportedLayoutError, match="differ from OpenSlide's"):
        verified_block_index(header, header.levels[0])


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("CMU-1-Small-Region.svs", 0),
        ("generic_jpeg_ycbcr_cmu1.tiff", 0),
        ("generic_deflate_boxes.tiff", 0),
        ("generic_lzw_rgb.tif", 0),
        ("label_mask_sparse_tiles.tif", 0),
        ("aperio_j2k_rgb_tcga.svs", 1),
    ],
)
def test_real_slides_match_openslide(name, tolerance):
    path = shared_slide(name)
    level = read_header(str(path)).levels[0]
    coords = np.random.default_rng(1).integers(0, (level.width, level.height), (12, 2))
    difference = read(path, coords, 224, "blocks")[0].astype(int) - openslide_tiles(
        path, coords, 224
    )
    assert np.abs(difference).max() <= tolerance


@pytest.mark.parametrize(("blocks_cached", "decodes"), [(0, 8), (1, 2), (2, 2)])
def test_the_decode_model_agrees_with_what_openslide_fetches(tmp_path, blocks_cached, decodes):
    path = write_slide(tmp_path / "big.tiff", stained(1024, 512), block=512, compression=None)
    coords = [(x, 0) for x in range(0, 1024, 128)]
    cache = blocks_cached * 512 * 512 * 4 + 1000
    jobs = read(path, coords, 128, "openslide", cache_bytes=cache)[2]
    assert sum(job.pixels_decoded for job in jobs) == decodes * 512**2
    # Raw blocks are fetched whole for every decode, so the bytes read count them independently.
    if jobs[0].bytes_read is None:
        pytest.skip("this kernel does not count a thread's reads")
    assert sum(job.bytes_read for job in jobs) // (512 * 512 * 3) == decodes


def test_a_block_larger_than_the_cache_is_decoded_for_every_tile():
    model = DecodeModel(Level(0, 8192, 8192, 1.0, (4096, 4096)), 32 << 20)
    assert [model.pixels_decoded(x, 0, 224, 224) // 224**2 for x in (0, 224)] == [334, 334]


def test_reads_are_merged_and_announced_ahead(tmp_path, monkeypatch):
    path = write_slide(tmp_path / "a.tiff", stained(1024, 1024), 64)
    calls = []

    def noting(name):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a: (calls.append((name, *a)), real(*a))[1])

    noting("pread"), noting("posix_fadvise")
    coords = [(x, y) for y in range(0, 1024, 64) for x in range(0, 1024, 64)]
    read(path, coords, 64, "blocks", batch=16)
    fd = next(call[1] for call in calls if call[0] == "posix_fadvise")
    reads = [n for n, call in enumerate(calls) if call[:2] == ("pread", fd)][-16:]
    announced = [
        ("posix_fadvise", fd, calls[n][3], calls[n][2], os.POSIX_FADV_WILLNEED) in calls[:n]
        for n in reads
    ]
    assert announced == [False] * 2 + [True] * 14


@pytest.mark.parametrize("damaged", [False, True])
def test_large_blocks_are_decoded_before_their_buffers_are_free(tmp_path, damaged):
    path = write_slide(tmp_path / "a.tiff", stained(1024, 1024), 256)
    coords = np.array([(x, y) for y in range(0, 960, 60) for x in range(0, 960, 60)])
    expected = openslide_tiles(path, coords, 64)
    if damaged:
        corrupt_block(path, 15)
    tiles, failed, jobs = read(path, coords, 64, "blocks", batch=8, buffers=6, workers=3)
    whole = ~(damaged & (coords + 64 > 768).all(axis=1))
    assert failed == set(np.flatnonzero(~whole))
    assert np.array_equal(tiles[whole], expected[whole])
    assert any(job.held_ns for job in jobs)
    assert all(0 < job.read_ns < job.t - job.start for job in jobs)

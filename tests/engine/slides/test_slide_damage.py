"""Blocks that are corrupt or absent, and headers that claim too much."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

import wsiprof
from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.tiling.grid import tissue_mask
from wsiprof.engine.tiling.overview import build_overview
from wsiprof.errors import InputError

from support import corrupt_block, openslide_tiles, stained
from tiff_kinds import APERIO, RGB, jpeg_of, retag, write_kind, write_streams

SOUND = jpeg_of(RGB[:64, :64], subsampling="420")


def beside_a_sound_block(stream):
    return write_streams("a.tiff", [SOUND + b"\0" * len(stream), stream], (64, 128, 3), (64, 64))


def by_blocks(path, corner, size=64):
    try:
        ((_, tiles),) = wsiprof.read_tiles(path, [corner], size, workers=0)
    except wsiprof.ReadError:
        return None
    return tiles.numpy()


def damaged_streams():
    random = np.random.default_rng(0)
    yield from (SOUND[: len(SOUND) // 2], SOUND[:-20] + SOUND[-2:], jpeg_of(RGB[:32, :64]))
    yield from (SOUND[:-2] + b"\0" * 40 + SOUND[-2:], jpeg_of(stained(256, 256)))
    restarts = io.BytesIO()
    Image.fromarray(RGB[:64, :64]).save(restarts, "JPEG", restart_marker_rows=1)
    yield from (restarts.getvalue(), restarts.getvalue().replace(b"\xff\xd2", b"\0\0"))
    for at in random.integers(700, len(SOUND) - 20, 40):
        yield SOUND[:at] + random.bytes(12) + SOUND[at + 12 :]


@pytest.mark.filterwarnings("error")
def test_a_jpeg_block_fails_where_it_does_in_openslide():
    failures = []
    for stream in damaged_streams():
        path = beside_a_sound_block(stream)
        try:
            expected = openslide_tiles(path, [(64, 0)], 64)
        except openslide.OpenSlideError:
            expected = None
        assert np.array_equal(by_blocks(path, (64, 0)), expected)
        assert by_blocks(path, (0, 0)) is not None
        failures.append(expected is None)
    assert 5 < sum(failures) < len(failures)


def test_a_block_of_mid_grey_is_not_taken_for_one_cut_short():
    path = beside_a_sound_block(jpeg_of(np.full((64, 64, 3), 128, np.uint8)))
    assert (by_blocks(path, (64, 0)) == 128).all()
    assert not build_overview(read_header(path), 1).damaged


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("kind", ["webp", "j2k", "lzw", "zstd", "planar", "grey jpeg"])
@pytest.mark.parametrize("layout", [{"tile": (64, 160)}, {"rowsperstrip": 16}])
def test_any_codecs_bad_block_costs_only_itself(kind, layout, cut):
    path = write_kind("a.tiff", kind, **layout)
    before = by_blocks(path, (0, 64)), build_overview(read_header(path), 2).pixels
    if cut:
        with tifffile.TiffFile(path) as file:
            first, *rest = file.pages[0].databytecounts
        name = "TileByteCounts" if "tile" in layout else "StripByteCounts"
        retag(path, **{name: (first * 3 // 4, *rest)})
    else:
        corrupt_block(path, 0)
    assert by_blocks(path, (0, 63)) is None
    assert np.array_equal(by_blocks(path, (0, 64)), before[0])
    overview = build_overview(read_header(path), 2)
    assert overview.damaged
    assert tissue_mask(overview)[:32].all()
    assert np.array_equal(overview.pixels[32:], before[1][32:])


def test_a_slide_with_no_sound_block_is_refused():
    corrupt_block(write_kind("a.tiff", "webp", tile=(256, 256)), 0)
    with pytest.raises(InputError, match="cannot decode"):
        build_overview(read_header("a.tiff"), 2)


@pytest.mark.parametrize("compression", ["zlib", "lzma"])
def test_blocks_with_no_data_are_never_tissue(compression):
    blocks = iter([RGB[:64, :64], None])
    options = {"shape": (64, 128, 3), "dtype": "uint8", "compression": compression}
    tifffile.imwrite("a.tiff", blocks, tile=(64, 64), **options)
    assert (by_blocks("a.tiff", (64, 0)) == 255).all()
    for try_blocks in (True, False):
        mask = tissue_mask(build_overview(read_header("a.tiff"), 4, try_blocks=try_blocks))
        assert (mask == (np.arange(32) < 16)).all()


def test_one_giant_strip_is_decoded_once_for_the_overview(monkeypatch):
    pixels = np.tile(stained(500, 140), (5, 14, 1))
    tifffile.imwrite("a.tiff", pixels, rowsperstrip=len(pixels), compression="zstd")
    calls, decode = [], BlockReader.decode
    monkeypatch.setattr(BlockReader, "decode", lambda *a: calls.append(decode(*a)))
    overview = build_overview(read_header("a.tiff"), 2)
    assert np.array_equal(overview.pixels, Image.fromarray(pixels).reduce(2))
    assert len(calls) == 1


def test_a_cut_in_a_subifd_is_truncation():
    with tifffile.TiffWriter("a.tiff") as file:
        file.write(RGB, subifds=1)
        file.write(RGB[::2, ::2], subfiletype=1)
    Path("a.tiff").write_bytes(Path("a.tiff").read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        read_header("a.tiff")


@pytest.mark.parametrize("name", ["TileOffsets", "TileByteCounts"])
@pytest.mark.parametrize("value", [1 << 31, (1 << 64) - 1])
def test_one_block_past_the_end_costs_only_itself(name, value):
    path = write_kind("a.tiff", "lzw", tile=(64, 64), bigtiff=True)
    with tifffile.TiffFile(path, mode="r+") as file:
        tag = file.pages[0].tags[name]
        tag.overwrite((tag.value[0], value, *tag.value[2:]), dtype=16)
    assert by_blocks(path, (64, 0)) is None
    assert np.array_equal(by_blocks(path, (0, 0))[0], RGB[:64, :64])
    assert build_overview(read_header(path), 2).damaged


def test_a_cut_is_truncation_anywhere_in_the_pyramid_but_not_in_a_photograph():
    with tifffile.TiffWriter("a.svs") as file:
        file.write(RGB, tile=(64, 64), description=APERIO, metadata=None)
        file.write(RGB[:40, :90], description="Aperio\nmacro", subfiletype=9, metadata=None)
    Path("a.svs").write_bytes(Path("a.svs").read_bytes()[:-100])
    assert np.array_equal(by_blocks("a.svs", (0, 0))[0], RGB[:64, :64])

    whole = Path(write_kind("b.tiff", "lzw", tile=(64, 64))).read_bytes()
    with tifffile.TiffFile("b.tiff") as file:
        starts = file.pages[0].dataoffsets
    for end in (*starts, *(start + 9 for start in starts), len(whole) - 1):
        Path("b.tiff").write_bytes(whole[:end])
        with pytest.raises(InputError, match="truncated"):
            read_header("b.tiff")


UNDER_A_CAP = """
import json, resource, sys
import psutil
from wsiprof.engine.tiling.overview import build_overview
from wsiprof.engine.slides.open import read_header
from wsiprof.errors import InputError

cap = psutil.Process().memory_info().vms + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[1:]:
    try:
        build_overview(read_header(path), 28)
    except InputError as error:
        print(json.dumps(str(error)))
"""


def test_headers_that_claim_too_much_are_refused_under_a_memory_cap():
    def square(side, name="Image"):
        return {f"{name}Width": side, f"{name}Length": side}

    tiled, strip = {"tile": (256, 256)}, {"rowsperstrip": 256}
    claims = [
        ("jpeg", tiled, square(1 << 16, "Tile"), "claims blocks of 65,536 x 65,536 px"),
        ("webp", tiled, square(1 << 30, "Tile"), "claims blocks of"),
        ("jpeg", tiled, square(4_000_000_000), "claims to be 4,000,000,000 x"),
        ("jpeg", tiled, square(1_000_000), "claims 15,264,649 blocks"),
        ("jpeg", tiled, square(500_000), "lists 1 block where its size needs 3,818,116"),
        ("lzw", strip, square(100_000) | {"RowsPerStrip": 100_000}, "claims blocks of"),
        ("raw", strip, square(100_000) | {"RowsPerStrip": 100_000}, "claims blocks of"),
        ("lzw", strip, square(0), "claims to be 0 x 0 px"),
    ]
    paths = [
        retag(write_kind(f"{number}.tiff", kind, **layout), **tags)
        for number, (kind, layout, tags, _) in enumerate(claims)
    ]
    lines = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, *paths]).splitlines()
    for line, (*_, words) in zip(lines, claims, strict=True):
        assert words in json.loads(line)

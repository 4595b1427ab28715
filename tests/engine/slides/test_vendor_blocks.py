"""Philips, DICOM and NDPI: the blocks reader gives OpenSlide's pixels, or refuses the level."""

import os
import struct
from contextlib import closing
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from vendor_formats import ITEM, NdpiLevel, write_dicom_level, write_ndpi, write_philips

import wsiprof
from wsiprof.engine.loading.worker import ReaderMaker
from wsiprof.engine.readers.choose import verified_block_index
from wsiprof.engine.readers.job import ROW, Source
from wsiprof.engine.readers.plan import plan_reads
from wsiprof.engine.slides.blocks import UnsupportedLayoutError
from wsiprof.engine.slides.dicom import index as dicom_index
from wsiprof.engine.slides.header import BLACK, WHITE
from wsiprof.engine.slides.open import block_index, read_header
from wsiprof.engine.tiling.overview import build_overview
from wsiprof.errors import InputError

from support import openslide_tiles, shared_slide, stained
from tiff_kinds import jpeg_of
from vendor_slides import blocks_of, padded, write_dicom

SIZE, BLOCK, TILE = (200, 136), (64, 48), 40
PIXELS = stained(*SIZE)
FRAMES = blocks_of(PIXELS, BLOCK)
RGB_JPEG = partial(jpeg_of, outcolorspace="rgb")
J2K = partial(imagecodecs.jpeg2k_encode, codecformat="j2k")


def read(header, level, origins, by_blocks=True, fill=WHITE):
    """The tiles at these pixels of the level, and the rows that failed."""
    index = verified_block_index(header, level) if by_blocks else None
    source = Source(header.path, level, TILE, index and index.format, fill=fill)
    plan = plan_reads(source, index, origins, batch_size=len(origins), buffers=2, workers=1)
    tiles, failed = np.zeros((len(origins), TILE, TILE, 3), np.uint8), set()
    with closing(ReaderMaker()(source)) as reader:
        for job in map(plan.job, range(len(plan.job_batches))):
            failed |= {*plan.batches[0][job.targets[reader.read(job, [tiles]).failed, ROW]]}
    return tiles[plan.batches[0].argsort()], failed


def covering(level):
    """Past every edge. On a large level, only some of them."""
    origins = np.mgrid[-7 : level.width + 9 : TILE, -7 : level.height + 9 : TILE].reshape(2, -1).T
    return origins[:: 1 + len(origins) // 100]


def assert_as_openslide(path, numbers=(0,)):
    header = read_header(str(path))
    for level in map(header.level, numbers):
        for fill in (WHITE, BLACK):
            ours, failed = read(header, level, covering(level), fill=fill)
            assert not failed
            assert np.array_equal(ours, read(header, level, covering(level), False, fill)[0])
    return header


def assert_refused(path, reason, number=0):
    header = read_header(str(path))
    with pytest.raises(UnsupportedLayoutError, match=reason):
        block_index(header, header.level(number))


def assert_fails_alone(path, harm, left, top, right, bottom):
    header = read_header(str(path))
    level = header.levels[0]
    origins = covering(level)
    sound = read(header, level, origins, by_blocks=False)[0]
    Path(path).write_bytes(harm(Path(path).read_bytes()))
    tiles, failed = read(header, level, origins)
    touches = ((origins + TILE > (left, top)) & (origins < (right, bottom))).all(axis=1)
    assert failed == {*np.flatnonzero(touches)}
    assert np.array_equal(tiles[~touches], sound[~touches])


def dicom(frames=FRAMES, sparse=False, path="a.dcm", size=SIZE, **options):
    corners = list(frames) if sparse else None
    return write_dicom_level(path, size, BLOCK, [*frames.values()], corners=corners, **options)


def ndpi_level(pixels, interval=(64, 8), subsampling="444", **options):
    strips = blocks_of(pixels, interval, partial(jpeg_of, subsampling=subsampling))
    return NdpiLevel(pixels.shape[1::-1], [*strips.values()], **options)


@pytest.mark.parametrize("rgb", [False, True])
def test_philips_padding_and_blank_blocks(rgb):
    levels = []
    for step in (1, 2, 8):
        pixels = padded(PIXELS[::step, ::step], 32)
        streams = [*blocks_of(pixels, (32, 32), RGB_JPEG if rgb else jpeg_of).values()]
        streams[1::5] = [b""] * len(streams[1::5])
        levels.append((step, pixels.shape[1::-1], streams))
    header = assert_as_openslide(write_philips("a.tiff", levels, (32, 32), rgb=rgb), range(3))
    assert (header.vendor, [each.width for each in header.levels]) == ("philips", [224, 112, 28])
    assert block_index(header, header.levels[1]).format.stream_of
    by_blocks, by_openslide = (build_overview(header, 4, 1, each) for each in (True, False))
    assert by_blocks.from_blocks and np.array_equal(by_blocks.pixels, by_openslide.pixels)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("table", "fragments"), [("basic", 1), ("basic", 3), ("extended", 1), (None, 1)]
)
def test_dicom_layouts(monkeypatch, sparse, table, fragments):
    monkeypatch.setattr(dicom_index, "_CHUNK_BYTES", 7)  # So that each position meets a border.
    frames = dict([*FRAMES.items()][::-2]) if sparse else FRAMES
    header = assert_as_openslide(dicom(frames, sparse, table=table, fragments=fragments))
    assert block_index(header, header.levels[0]).format.stream_of


@pytest.mark.parametrize(
    ("encode", "syntax", "colours"),
    [
        (RGB_JPEG, pydicom.uid.JPEGBaseline8Bit, "RGB"),
        (partial(J2K, reversible=True), pydicom.uid.JPEG2000Lossless, "YBR_RCT"),
        (partial(J2K, level=35, reversible=False), pydicom.uid.JPEG2000, "YBR_ICT"),
    ],
)
def test_dicom_codecs(encode, syntax, colours):
    frames = blocks_of(PIXELS, BLOCK, encode)
    assert_as_openslide(dicom(frames, syntax=syntax, PhotometricInterpretation=colours))


def test_each_dicom_level_is_read_from_its_own_file_through_a_link():
    Path("link.dcm").symlink_to(write_dicom("store", PIXELS)[2])
    assert_as_openslide("link.dcm", (0, 1))


def test_dicom_levels_that_cannot_be_matched_are_left_to_openslide():
    dicom(blocks_of(PIXELS[::3, ::3], BLOCK), path="b.dcm", size=(67, 46), mpp=1.5)
    assert_refused(dicom(), "fractional downsample", 1)
    Path("b.dcm").unlink()
    assert_refused(dicom(NumberOfOpticalPaths=2), "optical paths")
    assert_refused(dicom(blocks_of(PIXELS, BLOCK, RGB_JPEG)), "contradict its colour tag")
    assert_refused(dicom(table=None, fragments=2), "not one item for each frame")
    twice = write_dicom_level("a.dcm", SIZE, BLOCK, [FRAMES[0, 0]] * 2, corners=[(0, 0)] * 2)
    assert_refused(twice, "overlap")
    for part in (1, 2):
        tags = {"ConcatenationUID": "2.25.8", "InConcatenationNumber": part}
        half = dict([*FRAMES.items()][part - 1 :: 2])
        dicom(half, True, f"{' ab'[part]}.dcm", SOPInstanceUID=f"2.25.8.{part}", **tags)
    assert_refused("a.dcm", "concatenation")


@pytest.mark.parametrize("part", ["stream", "item"])
def test_a_damaged_frame_fails_only_its_own_tiles(part):
    def harm(data):
        at = data.index(FRAMES[64, 48]) - (8 if part == "item" else 0)
        return data[:at] + bytes(8) + data[at + 8 :]

    assert_fails_alone(dicom(), harm, 64, 48, 128, 96)


def test_a_ybr_full_pyramid_has_the_pixels_of_its_ybr_full_422_twin():
    def series(folder, colours):
        Path(folder).mkdir()
        half, tag = blocks_of(PIXELS[::2, ::2], BLOCK), {"PhotometricInterpretation": colours}
        dicom(path=f"{folder}/a.dcm", **tag)
        return read_header(dicom(half, True, f"{folder}/b.dcm", (100, 68), mpp=1, **tag))

    ours, twin = series("a", "YBR_FULL"), series("b", "YBR_FULL_422")
    assert (ours.needs_blocks, ours.stated_mpp, ours.notices) == (True, 0.5, ())
    for level, same in zip(ours.levels, twin.levels, strict=True):
        assert (level.stored_size, level.downsample) == (same.stored_size, same.downsample)
        origins = covering(level)
        assert np.array_equal(read(ours, level, origins)[0], read(twin, same, origins, False)[0])
    os.truncate("a/a.dcm", Path("a/a.dcm").stat().st_size - 3000)
    with pytest.raises(InputError, match=r"a\.dcm is truncated"):
        read_header("a/b.dcm")


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"TotalPixelMatrixColumns": 2**32 - 1}, "a side must be"),
        ({"Rows": 65535, "Columns": 65535}, "claims blocks of"),
        ({"NumberOfFrames": 2**31 - 1}, "count of frames"),
        (
            {"DimensionOrganizationType": "3D", "PhotometricInterpretation": "RGB"},
            "where its frames lie",
        ),
        ({"corners": [(x + 1, y) for x, y in FRAMES]}, "on a grid"),
        ({"corners": [(0, 0)]}, "one position each"),
        ({"syntax": pydicom.uid.JPEGLSLossless}, "transfer syntax"),
    ],
)
def test_a_series_that_neither_reader_takes_gets_the_reason(tags, reason):
    tags = {"PhotometricInterpretation": "YBR_FULL", **tags}
    with pytest.raises(InputError, match=reason):
        read_header(write_dicom_level("a.dcm", SIZE, BLOCK, [*FRAMES.values()], **tags))


def test_a_wild_offset_causes_no_huge_read():
    data = bytearray(Path(dicom()).read_bytes())
    struct.pack_into("<I", data, data.index(ITEM + struct.pack("<II", 48, 0)) + 52, 2**32 - 9)
    Path("a.dcm").write_bytes(data)
    assert_refused("a.dcm", "offsets are damaged")


@pytest.mark.parametrize("subsampling", ["444", "422"])
def test_no_colour_crosses_an_ndpi_interval(subsampling):
    pixels = stained(192, 160)
    levels = [ndpi_level(pixels[::n, ::n], (64 // n, 8), subsampling) for n in (1, 2)]
    level = assert_as_openslide(write_ndpi("a.ndpi", levels), (0, 1)).levels[0]
    assert (level.block, level.openslide_block) == ((64, 64), (64, 8))


def test_ndpi_beyond_4_gib_and_with_padded_intervals():
    level = ndpi_level(stained(128, 72))
    level.strips[3] = level.strips[3][:-2] + bytes(20) + b"\xff\xd9"
    assert_as_openslide(write_ndpi("a.ndpi", [level], gap=5 << 30))


def test_ndpi_levels_that_cannot_be_matched_are_left_to_openslide():
    pixels = stained(256, 128)
    full, whole = ndpi_level(pixels), ndpi_level(pixels[::4, ::4], (64, 32))
    assert_refused(write_ndpi("a.ndpi", [full, whole]), "level 1 is not stored", 1)
    assert_refused("a.ndpi", "no restart markers", 2)
    assert_refused(write_ndpi("a.ndpi", [full, full._replace(focal_plane=9)]), "focal planes")
    assert_refused(write_ndpi("a.ndpi", [ndpi_level(pixels, (64, 16), "420")]), "along y")


def test_a_damaged_interval_fails_only_its_blocks_tiles():
    level = ndpi_level(stained(192, 160))
    scan = level.strips[3 * 9 + 1][-60:-2]

    def harm(data):
        return data.replace(scan, b"\xff\xd9" + scan[2:])

    assert_fails_alone(write_ndpi("a.ndpi", [level]), harm, 64, 64, 128, 128)


@pytest.mark.parametrize(
    ("name", "numbers"), [("test3-TRITC 2 (560).ndpi", [2]), ("dicom/camelyon_jpeg.dcm", [0])]
)
def test_scanners_files(name, numbers):
    assert_as_openslide(shared_slide(name), numbers)


def test_the_ybr_full_sample_has_the_pixels_of_the_svs_that_it_was_made_from():
    header = read_header(str(max(shared_slide("dicom_series_ybr_full").iterdir())))
    origins = covering(header.levels[0])
    expected = openslide_tiles(shared_slide("CMU-1-Small-Region.svs"), origins, TILE)
    assert np.array_equal(read(header, header.levels[0], origins)[0], expected)
    assert (header.vendor, header.stated_mpp) == ("dicom", pytest.approx(0.499))
    assert "colour tag" in header.notices[0]  # Its streams are Aperio's, in RGB.


def test_damage_across_a_restart_marker_fails_the_blocks_on_both_sides():
    level = ndpi_level(stained(192, 160))
    end = level.strips[3 * 9 + 1][-60:-2]

    def harm(data):
        at = data.index(end) + len(end)
        return data[:at] + bytes(30) + data[at + 30 :]

    assert_fails_alone(write_ndpi("a.ndpi", [level]), harm, 64, 64, 192, 128)


def test_read_tiles_notices_a_change_in_any_file_of_a_series():
    full, coarse = write_dicom("series", stained(512, 512))[:2]

    def tile():
        ((_, tiles),) = wsiprof.read_tiles(full, [[128, 128]], 64, level=1, workers=0)
        return tiles.numpy()

    before, dataset = tile(), pydicom.dcmread(coarse)
    dataset.PatientName = "Anonymised^Name"
    dataset.save_as(coarse)
    assert (tile() == before).all()

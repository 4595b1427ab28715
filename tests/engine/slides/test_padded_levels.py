"""Levels whose sizes count padding, and levels that do not show what their sizes promise."""

import warnings
from contextlib import closing

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

import wsiprof
from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.engine.readers.job import Job, Source
from wsiprof.engine.readers.regions import RegionReader
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.tiling.opening import open_level
from wsiprof.engine.tiling.overview import build_overview
from wsiprof.errors import InputError
from wsiprof.settings import Settings

from support import corrupt_block, stained
from vendor_slides import SMALL_BLOCK as BLOCK
from vendor_slides import padded, write_series

FACTORS = (1, 2, 4, 8)


def on_glass(width=1100, height=840):
    pixels = np.full((height, width, 3), 243, np.uint8)
    pixels[400:800, 560:1040] = stained(480, 400)
    return pixels


PICTURE = on_glass()


def shrunk(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def write_levels(levels, mpps=None, *, path="a.tiff", subifds=False, first=None, **options):
    options = {"tile": (BLOCK, BLOCK), "compression": "zstd", "metadata": None, **options}
    with tifffile.TiffWriter(path) as file:
        for number, pixels in enumerate(levels):
            own = {"subfiletype": 1} if number else dict(first or {})
            if subifds and not number:
                own["subifds"] = len(levels) - 1
            if mpps:
                own |= {"resolution": [1e4 / mpps[number]] * 2, "resolutionunit": 3}
            file.write(pixels, **options, **own)
    return path


def philips_xml(factors):
    def spacing(factor):
        millimetres = f'"{factor / 2000}"'
        return f"<Attribute Name='DICOM_PIXEL_SPACING'>{millimetres} {millimetres}</Attribute>"

    levels = "".join(f"<DataObject>{spacing(factor)}</DataObject>" for factor in factors)
    return (
        "<DataObject ObjectType='DPUfsImport'><DataObject ObjectType='DPScannedImage'>"
        f"<Attribute Name='PIM_DP_IMAGE_TYPE'>WSI</Attribute>{spacing(1)}"
        f"<Attribute><Array>{levels}</Array></Attribute></DataObject></DataObject>"
    )


def padded_levels(factors=FACTORS, pixels=PICTURE, unit=BLOCK):
    return [padded(shrunk(pixels, factor), unit) for factor in factors]


def by_api(path, level, corner, size):
    with warnings.catch_warnings(action="ignore"):
        ((_, tiles),) = wsiprof.read_tiles(path, [corner], size, level=level.index, workers=0)
    return tiles.numpy()[0].astype(int)


def by_openslide(path, level, corner, size):
    source, tiles = Source(path, level, size), np.zeros((1, size, size, 3), np.uint8)
    targets = np.array([[0, *level.snap(np.array(corner)), 0, 0]])
    with closing(RegionReader(source)) as reader:
        assert not reader.read(Job(source, targets, None, 1), [tiles]).failed
    return tiles[0].astype(int)


def assert_true_scale(path, factors=FACTORS, tolerance=0):
    header = read_header(str(path))
    assert [level.downsample for level in header.levels] == list(factors)
    for level, factor in zip(header.levels, factors, strict=True):
        expected = shrunk(PICTURE, factor)[384 // factor :, 528 // factor :][:32, :32]
        assert np.abs(by_api(path, level, (528, 384), 32) - expected).mean() <= tolerance
        if not level.needs_blocks:  # OpenSlide blends pixels, as on any level at 4.0003.
            ours = by_openslide(header.path, level, (528, 384), 32)
            assert np.abs(ours - expected).mean() <= tolerance + 4
    return header


TRUE_MPPS = [0.5 * factor for factor in FACTORS]
STATEMENTS = {
    "true": {"mpps": TRUE_MPPS},
    "three digits": {"mpps": [0.253, 0.505, 1.01, 2.02]},
    "copied": {"mpps": [0.5] * 4},
    "from the sizes": {"mpps": [0.5 * 1152 / width for width in (1152, 576, 320, 192)]},
    "none": {},
}


@pytest.mark.parametrize("statement", STATEMENTS)
@pytest.mark.parametrize("layout", [{}, {"subifds": True}, {"compression": "lzma"}])
def test_padded_levels_have_their_true_scale(statement, layout):
    options = {"compressionargs": {"level": 0}} if "compression" in layout else {}
    assert_true_scale(write_levels(padded_levels(), **STATEMENTS[statement], **layout, **options))


def test_padding_that_is_not_of_its_own_blocks_needs_a_statement():
    assert_true_scale(write_levels(padded_levels(unit=32), TRUE_MPPS, tile=(48, 48)))
    assert_true_scale(write_levels(padded_levels(), TRUE_MPPS, tile=None, path="strips.tiff"))


def test_philips_xml_counts_where_openslide_ignores_it():
    factors = (1, 3, 6)
    path = write_levels(padded_levels(factors), first={"description": philips_xml(factors)})
    header = assert_true_scale(path, factors)
    assert (header.vendor, header.stated_mpp) == ("generic-tiff", 0.5)


def test_dicom_levels_state_their_own_spacing():
    factors = (1, 3, 6)
    levels = list(zip(padded_levels(factors), (0.5, 1.5, 3), strict=True))
    write_series("d", [(pixels, 7) for pixels, _ in levels], series="2.25.6")
    assert assert_true_scale(write_series("d", levels)[1], factors, tolerance=9).corrected


def test_levels_of_one_block_are_told_apart_by_their_statements_or_left_out():
    factors = (1, 4, 32, 64)
    header = read_header(write_levels(padded_levels(factors), [0.5 * f for f in factors]))
    for level, factor in zip(header.levels, factors, strict=True):
        assert np.array_equal(
            by_api("a.tiff", level, (0, 0), 13), shrunk(PICTURE, factor)[:13, :13]
        )
    unstated = read_header(write_levels(padded_levels(factors), path="b.tiff"))
    assert [level.downsample for level in unstated.levels] == [1, 4]


@pytest.mark.parametrize("read", [by_api, by_openslide])
def test_padding_is_never_shown(read):
    level = read_header(write_levels(padded_levels(), TRUE_MPPS)).levels[3]
    tile = read("a.tiff", level, (-80, -80), 220)
    assert np.abs(tile[10:110, 10:145] - shrunk(PICTURE, 8)[:100, :135]).max() == 0
    tile[10:122, 10:154] = 255
    assert (tile == 255).all()


@pytest.mark.parametrize("reader", ["blocks", "openslide"])
def test_a_padded_slide_gives_the_tiles_of_a_plain_one(reader):
    levels = padded_levels(pixels=(whole := padded(PICTURE, fill=243)))
    plain = write_levels([shrunk(whole, factor) for factor in FACTORS], TRUE_MPPS, path="b.tiff")
    settings = Settings(mpp=1, reader=reader)
    ours, theirs = (
        prepare_slide(SlideRequest(0, path, settings, 32, 8, 0, None))
        for path in (write_levels(levels, TRUE_MPPS), plain)
    )
    assert len(ours.coords) > 30
    assert np.array_equal(ours.coords, theirs.coords)
    assert (read_header("a.tiff").corrected, read_header(plain).corrected) == (True, False)


def test_where_only_tifffile_reads_it_only_padding_that_keeps_the_shape_was_misread():
    square = padded_levels(pixels=on_glass(1100, 1100))
    assert read_header(write_levels(square, TRUE_MPPS, tile=None)).corrected
    assert not read_header(write_levels(padded_levels(), TRUE_MPPS, tile=None)).corrected


CLAIMS = {
    "none": lambda ratio: None,
    "copied": lambda ratio: 0.5,
    "exact": lambda ratio: 0.5 * ratio,
    "three digits": lambda ratio: float(f"{0.2527 * ratio:.3g}"),
    "inverted": lambda ratio: 0.5 / ratio,
}


@pytest.mark.parametrize("claim", CLAIMS)
@pytest.mark.parametrize(
    "sizes",
    [
        [(1103, 843), (275, 210), (68, 52)],
        [(1025, 1027), (256, 256), (64, 64)],
        [(1152, 576), (384, 192), (128, 64)],
        [(1000, 1000), (707, 707), (128, 128)],
    ],
)
def test_ordinary_downsamples_stay_as_openslide_has_them(sizes, claim):
    mpps = [CLAIMS[claim](sizes[0][0] / width) for width, _ in sizes]
    path = write_levels([np.zeros((h, w, 3), np.uint8) for w, h in sizes], mpps[0] and mpps)
    header = read_header(path)
    with openslide.OpenSlide(path) as slide:
        assert tuple(level.downsample for level in header.levels) == slide.level_downsamples
    assert not header.corrected


def opened(path, level=0, downsample=8):
    header = read_header(path)
    return open_level(header, header.levels[level], downsample, 1).overview


def misplaced(factor):
    """Of the size that the factor gives, with the picture in a corner."""
    level, smaller = np.full_like(shrunk(PICTURE, factor), 243), shrunk(PICTURE, factor * 3 // 2)
    level[: len(smaller), : smaller.shape[1]] = smaller
    return level


def test_an_overview_that_does_not_line_up_is_built_from_a_level_that_does():
    path = write_levels([PICTURE, shrunk(PICTURE, 2), misplaced(4), misplaced(8)])
    expected = shrunk(shrunk(PICTURE, 2), 4)
    assert np.array_equal(opened(path).pixels, expected)
    assert np.array_equal(opened(path, level=1).pixels, expected)


def test_a_level_that_does_not_line_up_with_level_0_fails_the_slide():
    path = write_levels([PICTURE, misplaced(2), shrunk(PICTURE, 8)])
    with pytest.raises(InputError, match=r"level 1 of a\.tiff does not line up.*--level 0"):
        opened(path, level=1)


def healthy_pictures():
    random, (y, x) = np.random.default_rng(0), np.mgrid[:512, :512]
    speck = np.full((512, 512), 243)
    speck[300:309, 400:409] = 0
    greys = {
        "blank": np.full((512, 512), 255),
        "uniform": np.full((512, 512), 120),
        "stripes": x % 8 // 4 * 255,
        "moire": (x % 7 // 4 ^ y % 9 // 4) * 255,
        "noise": random.integers(0, 256, (512, 512)),
        "dust": (random.random((512, 512)) > 0.01) * 255,
        "speck": speck,
    }
    return {name: np.uint8(np.dstack([grey] * 3)) for name, grey in greys.items()}


@pytest.mark.parametrize("method", ["NEAREST", "BOX", "LANCZOS"])
@pytest.mark.parametrize("name", healthy_pictures())
def test_a_healthy_slide_keeps_its_overview(name, method):
    image = Image.fromarray(healthy_pictures()[name])
    levels = [np.asarray(image.resize((n, n), Image.Resampling[method])) for n in (512, 256, 64)]
    path = write_levels(levels)
    assert np.array_equal(opened(path, level=1).pixels, levels[2])


def test_damage_and_unscanned_parts_are_no_sign_of_misalignment():
    whole = stained(512, 512)
    levels = [whole.copy(), shrunk(whole, 2), shrunk(whole, 8)]
    levels[0][:, :256] = 255
    path = write_levels(levels)
    expected = build_overview(read_header(path), 8).pixels
    assert np.array_equal(opened(path, level=1).pixels, expected)
    for block in range(4, 60):
        corrupt_block(write_levels([whole, *levels[1:]]) if block == 4 else path, block)
    assert np.array_equal(opened(path, level=1).pixels, expected)

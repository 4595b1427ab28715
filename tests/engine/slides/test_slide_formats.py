"""TIFFs that OpenSlide refuses or misreads. The right pixels are those that were written."""

import warnings

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import wsiprof
from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.engine.run.survey import survey_slide
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.slides.scale import choose_scale
from wsiprof.engine.tiling.overview import build_overview
from wsiprof.engine.trials import decoding
from wsiprof.errors import InputError
from wsiprof.events import RunClock
from wsiprof.settings import Settings

from support import openslide_tiles, shared_slide, stained
from tiff_kinds import (
    ALPHA,
    APERIO,
    GREY,
    HEIGHT,
    RGB,
    WIDTH,
    jpeg_of,
    retag,
    write_kind,
    write_streams,
)


def picture(path, level=0):
    """The level, put together from tiles that straddle its blocks and its edges."""
    found = read_header(str(path)).levels[level]
    corners = np.mgrid[-20 : found.width : 50, -20 : found.height : 50].reshape(2, -1).T
    canvas = np.full((found.height + 70, found.width + 70, 3), 255, np.uint8)
    coords = corners * found.downsample
    with warnings.catch_warnings(action="ignore"):
        for rows, tiles in wsiprof.read_tiles(path, coords, 50, level=level, workers=0):
            for (x, y), tile in zip(corners[rows.numpy()] + 20, tiles.numpy(), strict=True):
                canvas[y : y + 50, x : x + 50] = tile
    inside = canvas[20:-50, 20:-50].astype(int)
    canvas[20:-50, 20:-50] = 255
    assert (canvas == 255).all(), "past the edge it is white"
    return inside


def assert_shows(path, expected, tolerance=0):
    assert np.abs(picture(path) - expected).max() <= tolerance
    for factor in (1, 7):
        overview = build_overview(read_header(str(path)), factor)
        reduced = np.asarray(Image.fromarray(np.uint8(expected)).reduce(factor), int)
        assert np.abs(overview.pixels - reduced).max() <= tolerance
        assert not overview.damaged


def prepare(path, **settings):
    return prepare_slide(SlideRequest(0, str(path), Settings(**settings), 32, 8, 0, None))


@pytest.mark.parametrize("kind", ["webp", "j2k", "bio-formats j2k"])
def test_codecs_that_openslide_lacks(kind):
    assert read_header(write_kind("a.tiff", kind, tile=(48, 64))).needs_blocks
    assert_shows("a.tiff", RGB)


@pytest.mark.parametrize("rows", [1, 7, 80, HEIGHT])
@pytest.mark.parametrize("kind", ["raw", "lzw", "planar", "raw planar", "webp"])
def test_strips(kind, rows):
    assert_shows(write_kind("a.tiff", kind, rowsperstrip=rows), RGB)


@pytest.mark.parametrize("kind", ["jpeg", "rgb jpeg", "grey jpeg"])
def test_jpeg_strips(kind):
    path = write_kind("a.tiff", kind, rowsperstrip=16)
    with Image.open(path) as image:
        assert_shows(path, np.asarray(image.convert("RGB")))


@pytest.mark.parametrize("kind", ["grey", "white is zero", "palette", "rgba", "premultiplied"])
def test_colours_in_strips_are_those_that_openslide_gives_in_tiles(kind):
    tiled = openslide_tiles(write_kind("tiled.tiff", kind, tile=(64, 64)), [(0, 0)], WIDTH)
    assert_shows(write_kind("a.tiff", kind, rowsperstrip=9), tiled[0, :HEIGHT])


def test_grey_with_alpha_and_one_bit_pixels():
    on_white = 255 - (255 - GREY) * (ALPHA / 255)
    assert_shows(
        write_kind("a.tiff", "grey and alpha", tile=(64, 64)), np.dstack([on_white] * 3), 2
    )
    assert_shows(write_kind("b.tiff", "bilevel"), np.dstack([255 * (GREY > 200)] * 3))


@pytest.mark.parametrize("layout", [{"rowsperstrip": 9}, {"tile": (32, 48), "compression": "lzma"}])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_what_openslide_cannot_open_is_read_as_it_is_displayed(orientation, layout):
    stored = Image.fromarray(RGB)
    stored.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(stored))
    assert_shows(write_kind("a.tiff", f"orientation {orientation}", **layout), expected)


@pytest.mark.parametrize("orientation", [2, 3, 4, 6, 7, 8])
def test_what_openslide_would_scramble_is_read_upright(orientation):
    stored = Image.fromarray(RGB)
    stored.getexif()[274] = orientation
    path = write_kind("a.tiff", f"orientation {orientation}", tile=(32, 48))
    assert_shows(path, np.asarray(ImageOps.exif_transpose(stored)))
    assert read_header(path).corrected
    with pytest.raises(InputError, match="--reader blocks"):
        prepare(path, reader="openslide")


def test_what_openslide_would_scramble_is_refused_if_only_it_can_decode_it():
    turned = {"tile": (32, 32), "extratags": [(274, "H", 1, 3)]}
    tifffile.imwrite("a.tiff", np.uint16(RGB) << 8, **turned)
    with pytest.raises(InputError, match="convert it to an upright"):
        read_header("a.tiff")
    assert read_header(write_kind("b.tiff", "grey jpeg orientation 3", tile=(32, 32))).corrected
    assert not read_header(write_kind("c.tiff", "orientation 3", rowsperstrip=9)).corrected


@pytest.mark.parametrize("kind", ["orientation 5", "jpeg orientation 3"])
def test_a_tag_that_openslide_ignores_is_announced(kind):
    path = write_kind("a.tiff", kind, tile=(64, 64))
    assert "ignored" in prepare(path).notices[0]
    assert not read_header(path).corrected
    with pytest.warns(UserWarning, match="ignored"):
        wsiprof.read_tiles(path, [], 32)


@pytest.mark.parametrize(
    ("encoding", "tag", "description"),
    [
        ({"subsampling": "420"}, 2, None),
        ({"subsampling": "420"}, 2, APERIO),
        ({"subsampling": "444"}, 2, None),
        ({"outcolorspace": "rgb"}, 6, None),
        ({"outcolorspace": "rgb"}, 6, APERIO),
    ],
)
def test_a_false_colour_tag_is_overruled_by_the_stream(encoding, tag, description):
    stream = jpeg_of(RGB[:64, :64], **encoding)
    write_streams("a.tiff", [stream], (64, 64, 3), (64, 64), description=description)
    retag("a.tiff", PhotometricInterpretation=tag)
    assert np.abs(picture("a.tiff") - RGB[:64, :64]).mean() < 6
    assert read_header("a.tiff").stated_mpp == (description and 0.25)
    assert "streams contradict" in read_header("a.tiff").notices[0]


def test_a_jfif_marker_alone_does_not_overrule_aperios_tag():
    stream = jpeg_of(RGB[:64, :64], colorspace="ycbcr", outcolorspace="ycbcr", subsampling="444")
    assert b"JFIF" in stream
    write_streams("a.svs", [stream], (64, 64, 3), (64, 64), description=APERIO)
    slide = prepare(retag("a.svs", PhotometricInterpretation=2), mpp=0.25)
    assert (slide.facts.vendor, slide.facts.reader, slide.notices) == ("aperio", "blocks", [])
    assert np.abs(picture("a.svs") - RGB[:64, :64]).mean() < 6


@pytest.mark.parametrize(
    "first", [{"subfiletype": 1}, {"subfiletype": 1, "tile": (32, 32)}, {}, {"subifds": 1}]
)
def test_a_smaller_first_page_is_not_the_slide(first):
    with tifffile.TiffWriter("a.tiff") as file:
        file.write(RGB[::2, ::2], metadata=None, **first)
        file.write(RGB, tile=(32, 32), metadata=None)
    assert np.array_equal(picture("a.tiff"), RGB)
    assert bool(read_header("a.tiff").notices) == ("subfiletype" not in first)


@pytest.mark.parametrize("tile", [None, (32, 32)])
def test_an_unspecified_fourth_sample_is_not_alpha(tile):
    options = {"photometric": "rgb", "extrasamples": ["unspecified"], "tile": tile}
    tifffile.imwrite("a.tiff", np.dstack([RGB, GREY * 0]), **options)
    assert_shows("a.tiff", RGB)


@pytest.mark.parametrize("tile", [None, (32, 32)])
def test_pixels_that_are_not_square_get_a_notice(tile):
    options = {"tile": tile, "resolutionunit": "centimeter"}
    assert not read_header(write_kind("a.tiff", "lzw", resolution=(2e4, 20_050), **options)).notices
    write_kind("b.tiff", "lzw", resolution=(2e4, 4e4), **options)
    metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 250, "PhysicalSizeYUnit": "nm"}
    tifffile.imwrite("c.ome.tiff", RGB, tile=tile, metadata=metadata)
    for path in ("b.tiff", "c.ome.tiff"):
        assert "0.5 µm/px along x and 0.25 along y" in read_header(path).notices[0]


def test_an_rgb_stream_that_says_nothing_and_shares_its_tables():
    """As Aperio writes them."""
    stream = jpeg_of(RGB[:64, :64], outcolorspace="rgb")
    tables, frame, codes, scan = (stream.index(bytes([255, m])) for m in (0xDB, 0xC0, 0xC4, 0xDA))
    bare = bytearray(stream[:2] + stream[frame:codes] + stream[scan:])
    bare[12:21:3] = bare[26:32:2] = b"\0\1\2"
    shared = stream[:2] + stream[tables:frame] + stream[codes:scan] + stream[-2:]
    write_streams("a.svs", [bytes(bare)], (64, 64, 3), (64, 64), jpegtables=shared)
    retag("a.svs", PhotometricInterpretation=2)
    assert_shows("a.svs", openslide_tiles("a.svs", [(0, 0)], 64)[0])
    assert np.abs(picture("a.svs") - RGB[:64, :64]).mean() < 6


def test_aperios_jpeg_2000_with_subsampled_chroma_is_converted_once():
    # 16 x 16 px of one colour in YCbCr 4:2:2, from opj_compress: imagecodecs cannot write that.
    stream = bytes.fromhex(
        "ff4fff51002f0000000000100000001000000000000000000000001000000010000000000000000000030701"
        "01070201070201ff52000c00000001000004040001ff5c00044040ff640005000178ff90000a000000000041"
        "0001ff93c0f846115054aff49cc1f20e14005cadd0f471400000018484bfc7d42c14005cadd6543d00000001"
        "8484bf6b1100000309097fffd9"
    )
    write_streams("a.svs", [stream], (16, 16, 3), (16, 16), compression=33003, description=APERIO)
    assert prepare("a.svs").facts.reader == "blocks"
    assert np.abs(picture("a.svs") - (200, 80, 150)).max() <= 3


@pytest.mark.parametrize("mode", ["YCbCr", "RGB"])
def test_libvips_stores_jpeg_2000_in_either_colour_space_under_the_same_tags(mode):
    stain = np.random.default_rng(0).uniform(0, 1, (32, 32, 1))
    pixels = (240 * np.exp(-stain * (0.4, 1.1, 0.5))).astype(np.uint8)
    stored = np.asarray(Image.fromarray(pixels).convert(mode))
    options = {"compression": 33004, "photometric": "rgb", "tile": (16, 16), "metadata": None}
    with tifffile.TiffWriter("a.tif") as file:
        for level in (stored, stored[::2, ::2]):
            file.write(level, compressionargs={"reversible": True}, **options)
    assert np.abs(picture("a.tif") - pixels.astype(int)).max() <= 3
    assert len(read_header("a.tif").levels) == (2 if mode == "RGB" else 1)


def write_ome(path, pixels, axes, *, label=False, unit="µm", size=0.25, **options):
    metadata = {"axes": axes, "PhysicalSizeX": size, "PhysicalSizeXUnit": unit}
    halved = tuple(slice(None, None, 2 if axis in "YX" else 1) for axis in axes)
    options = {"tile": (32, 32), "compression": "zlib", **options}
    with tifffile.TiffWriter(path, ome=True) as file:
        if label:
            file.write(RGB[:32, :32], tile=(32, 32), metadata={"PhysicalSizeX": 40})
        file.write(pixels, subifds=1, metadata=metadata, **options)
        file.write(pixels[halved], subfiletype=1, **options)
    return path


PLANES = RGB.transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("pixels", "axes", "options"),
    [
        (RGB, "YXS", {}),
        (RGB, "YXS", {"label": True, "unit": "nm", "size": 250}),
        (RGB, "YXS", {"tile": None, "unit": "mm", "size": 0.00025}),
        (PLANES, "SYX", {"photometric": "rgb", "planarconfig": "separate"}),
        (PLANES, "CYX", {"photometric": "minisblack"}),
        (np.stack([PLANES, 255 - PLANES], axis=1), "CZYX", {"photometric": "minisblack"}),
        (np.stack([PLANES, 255 - PLANES]), "ZCYX", {"photometric": "minisblack"}),
    ],
)
def test_ome_has_its_spacing_and_its_levels(pixels, axes, options):
    path = write_ome("a.ome.tiff", pixels, axes, **options)
    assert np.array_equal(picture(path), RGB)
    assert np.array_equal(picture(path, level=1), RGB[::2, ::2])
    slide = prepare(path, mpp=0.5)
    assert (slide.facts.level, slide.facts.reader) == (1, "blocks")
    assert slide.facts.slide_mpp == pytest.approx(0.25)
    notices = " ".join(slide.notices)
    assert ("red, green and blue" in notices, "2 planes" in notices) == ("C" in axes, "Z" in axes)


def test_later_pages_are_levels_only_if_they_show_the_slide():
    with tifffile.TiffWriter("a.tiff") as file:
        for number, pixels in enumerate([RGB, RGB[:60, :30], RGB[::2, ::2]]):
            file.write(pixels, subfiletype=int(number > 0), metadata=None)
    assert [level.downsample for level in read_header("a.tiff").levels] == [1, 2]
    assert np.array_equal(picture("a.tiff", level=1), RGB[::2, ::2])


@pytest.mark.parametrize(
    ("pixels", "options", "reason"),
    [
        (np.uint16(GREY), {}, "uint16, not 8-bit"),
        (np.float32(GREY), {"tile": (32, 32)}, "float32, not 8-bit"),
        (np.uint16(PLANES), {"ome": True, "tile": (32, 32)}, "3 channels of uint16"),
        (np.stack([GREY] * 5), {"ome": True, "tile": (32, 32)}, "5 channels of uint8"),
        (np.stack([GREY] * 2), {}, "2 grey pages"),
    ],
)
def test_fluorescence_is_refused_and_not_shown_in_part(pixels, options, reason):
    tifffile.imwrite("a.tiff", pixels, photometric="minisblack", **options)
    with pytest.raises(InputError, match=reason):
        read_header("a.tiff")


@pytest.mark.parametrize("tile", [None, (32, 32)])
@pytest.mark.parametrize(
    ("resolution", "value"), [((0, 1000), "resolution of 0"), ((72, 1), "352.78")]
)
def test_a_spacing_that_cannot_be_true_is_named(tile, resolution, value):
    path = write_kind("a.tiff", "lzw", tile=tile, resolution=(1, 1), resolutionunit="inch")
    header = read_header(retag(path, XResolution=resolution))
    with pytest.raises(InputError, match=f"{value}.*--slide-mpp"):
        choose_scale(header, Settings(mpp=0.5))
    assert value in choose_scale(header, Settings()).notice


def test_only_the_blocks_reader_is_offered_where_openslide_fails(monkeypatch):
    tifffile.imwrite("a.tiff", stained(500, 300), rowsperstrip=7, compression="lzw")
    with pytest.raises(InputError, match="--reader blocks"):
        prepare("a.tiff", reader="openslide")
    survey = survey_slide("a.tiff")
    assert list(survey.costs) == ["blocks"]
    assert survey.costs["blocks"].ns_per_tile > 0
    monkeypatch.setattr(decoding, "_SECONDS", 0.001)
    assert decoding.time_decoding(survey.slide, "cpu", RunClock(), print)[0][3] > 0


def test_real_files_that_openslide_refuses():
    original = openslide_tiles(shared_slide("CMU-1-Small-Region.svs"), [(900, 900)], 400)
    ((_, webp),) = wsiprof.read_tiles(shared_slide("generic_webp_cmu1.tiff"), [(900, 900)], 400)
    assert np.abs(webp.numpy().astype(int) - original).mean() < 12
    ome = shared_slide("ome_jpeg.ome.tiff")
    assert np.array_equal(picture(ome), tifffile.imread(ome))

import os
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from wsiprof import InputError
from wsiprof.engine.slides.header import Level, SlideHeader
from wsiprof.engine.slides.tiff.layout import as_stored
from wsiprof.engine.tiling.masks.read import read_mask

from support import shared_slide, stained

# On the 2000 x 1500 px slide: six whole tiles of 100 px, and two that are 40% covered.
WHOLE = [[x, y] for y in (100, 200) for x in (200, 300, 400)]


def marked(downsample=4):
    pixels = np.zeros((1500, 2000), np.uint8)
    pixels[100:300, 200:540] = 1
    return pixels[::downsample, ::downsample]


def image(pixels, name="m.png", palette=None, **options):
    picture = Image.fromarray(pixels)
    if palette:
        picture.putpalette(palette)
    picture.save(name, **options)
    return name


def tiff(*levels, **options):
    with tifffile.TiffWriter("m.tif") as file:
        for number, pixels in enumerate(levels):
            file.write(pixels, subfiletype=int(number > 0), metadata=None, **options)
    return "m.tif"


def coloured(glass, tissue):
    return np.uint8([glass, tissue])[marked()]


def header(width, height):
    return SlideHeader("/a.svs", "aperio", (Level(0, width, height, 1, None),), None, False, 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda: image(marked(1)),
        lambda: image(marked(20) * 255),
        lambda: image(marked() > 0),
        lambda: image(marked().astype(np.uint16) * 256),
        lambda: image(marked() * 255, "m.jpg", quality=30),
        lambda: image(coloured((0, 0, 0), (0, 0, 1))),
        lambda: image(coloured((0, 0, 0, 255), (9, 0, 0, 255))),
        lambda: image(coloured((255, 255, 255, 0), (9, 0, 0, 99))),
        lambda: image(coloured((0, 0, 0, 0), (0, 0, 0, 255))),
        lambda: image(1 - marked(), palette=[255, 255, 255, 0, 0, 0]),
        lambda: image(marked(), palette=[68, 1, 84, 253, 231, 37]),
        lambda: image(1 - marked(), palette=[9, 9, 9, 255, 255, 255], transparency=1),
        lambda: tiff(marked() > 0),
        lambda: tiff(np.where(marked(), 0.5, np.nan), rowsperstrip=7),
        lambda: tiff(marked(1) * 255, tile=(48, 48), compression="jpeg"),
        lambda: tiff(marked(1), marked(2), marked(4), tile=(64, 64), compression="lzw"),
        lambda: tiff(marked(), colormap=np.tile(np.arange(256, dtype=np.uint16)[::-1], (3, 1))),
    ],
)
def test_every_kind_of_mask_gives_the_same_tiles(prepare, write):
    path = write()
    prepared = prepare(mask=path, min_tissue=0.45)
    assert (prepared.coords.tolist(), prepared.notices) == (WHOLE, [])
    assert prepared.facts.tiles_from == str(Path(path).absolute())
    assert prepare(mask=path, min_tissue=0.01).facts.tiles == 8


def test_shares_are_exact_where_a_masks_pixels_are_as_large_as_tiles(prepare):
    pixels = np.zeros((12, 16), np.uint8)
    pixels[0, 0] = 1  # 125 px a side.
    counts = [prepare(mask=image(pixels), min_tissue=m).facts.tiles for m in (1, 0.25, 0.06, 0)]
    assert counts == [1, 3, 4, 20 * 15]


def test_blank_thin_and_full_masks_get_hints(prepare):
    assert "0 tiles: m.png is blank" in prepare(mask=image(marked() * 0)).notices[0]
    thin = image(np.eye(375, 500, dtype=np.uint8))
    assert "lower --min-tissue" in prepare(mask=thin).notices[0]
    assert "marks 100%" in prepare(mask=image(marked() + 1)).notices[0]


def test_a_mask_of_another_shape_or_a_damaged_one_is_refused(prepare):
    with pytest.raises(InputError, match=r"375 x 500 px, which is not the shape .* 2,000 x 1,500"):
        prepare(mask=image(marked().T))
    for path in (image(marked()), tiff(marked(), tile=(64, 64))):
        os.truncate(path, Path(path).stat().st_size // 2)
        with pytest.raises(InputError, match="truncated"):
            prepare(mask=path)


@pytest.mark.parametrize("width", [15_000, 400_000])
def test_an_image_that_declares_a_huge_size_is_refused_unread(prepare, width):
    data = bytearray(Path(image(marked())).read_bytes())
    data[16:24] = struct.pack(">II", width, width * 3 // 4)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("m.png").write_bytes(data)
    with pytest.raises(InputError, match="over the limit"):
        prepare(mask="m.png")


def test_a_full_size_tiled_mask_is_read_in_little_memory():
    block = zlib.compress(b"\1" * 512**2)
    blocks = (block if number % 4 == 0 else None for number in range(32 * 32))
    options = {"shape": (16384, 16384), "dtype": "u1", "tile": (512, 512), "compression": "zlib"}
    tifffile.imwrite("m.tif", (block or b"" for block in blocks), **options)
    tracemalloc.start()
    try:
        coverage = read_mask("m.tif", header(16384, 16384), 28)
        assert tracemalloc.get_traced_memory()[1] < 16384**2 / 3
    finally:
        tracemalloc.stop()
    assert coverage.share_of(header(16384, 16384).levels[0]) == pytest.approx(0.25)


@pytest.mark.parametrize("subifds", [None, 1])
def test_only_the_smallest_level_that_serves_is_read(subifds):
    with tifffile.TiffWriter("m.tif") as file:
        file.write(marked(1), tile=(64, 64), subifds=subifds)
        file.write(marked(4), tile=(64, 64), subfiletype=1)
    assert np.array_equal(read_mask("m.tif", header(2000, 1500), 6).shares, marked(4))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_mask_is_turned_where_a_slide_would_be(orientation):
    tag = [(274, "H", 1, orientation)]
    stored = np.ascontiguousarray(as_stored(marked(), orientation))
    for options in ({"rowsperstrip": 7}, {"tile": (64, 48), "compression": "lzma"}):
        turned = read_mask(tiff(stored, extratags=tag, **options), header(2000, 1500), 4)
        assert np.array_equal(turned.shares, marked())
    # OpenSlide opens this one. It would ignore a plain transposition, and scramble the rest.
    pixels = marked() if orientation == 5 else stored
    tiled = read_mask(tiff(pixels, tile=(64, 64), extratags=tag), header(2000, 1500), 4)
    assert np.array_equal(tiled.shares, marked())


def test_a_tiff_whose_pages_form_a_ring_is_still_read(prepare):
    data = bytearray(Path(tiff(marked())).read_bytes())
    (tags,) = struct.unpack_from("<H", data, 8)
    struct.pack_into("<I", data, 10 + 12 * tags, 8)
    Path("m.tif").write_bytes(data)
    assert prepare(mask="m.tif", min_tissue=0.5).coords.tolist() == WHOLE


def outlined(unscanned=0):
    """As CLAM and TRIDENT draw it: a green line round the tissue, and unscanned areas black."""
    picture = Image.new("RGB", (500, 375), (241, 239, 243))
    tissue = np.random.default_rng(0).integers(-25, 25, (150, 200, 1)) + stained(200, 150) * 0.9
    picture.paste(Image.fromarray(tissue.astype(np.uint8)), (150, 110))
    ImageDraw.Draw(picture).rectangle((150, 110, 350, 260), outline=(0, 255, 0), width=6)
    return np.asarray(ImageOps.expand(ImageOps.crop(picture, unscanned), unscanned))


@pytest.mark.parametrize(
    "write",
    [
        lambda: image(outlined()),
        lambda: image(outlined(), "m.jpg"),
        lambda: image(outlined(unscanned=90), "m.jpg"),
        lambda: image(outlined()[..., 2], "m.jpg"),
        lambda: Image.fromarray(outlined()).quantize().save("m.png") or "m.png",
        lambda: tiff(outlined().repeat(2, 0).repeat(2, 1), tile=(48, 80)),
    ],
)
def test_a_picture_of_the_slide_is_not_a_mask(prepare, write):
    with pytest.raises(InputError, match=r"is a picture of a slide.* --coords"):
        prepare(mask=write())


@pytest.mark.parametrize("name", ["m.png", "m.jpg"])
def test_masks_of_many_colours_or_shades_are_not_taken_for_pictures(prepare, name):
    random = np.random.default_rng(0)
    colours = np.uint8([[255, 255, 255], [255, 0, 0], [0, 200, 0], [200, 120, 220]])
    labels = colours[random.integers(0, 4, (25, 25)).repeat(15, 0).repeat(20, 1)]
    confidence = random.integers(160, 256, (375, 500), np.uint8)
    blurred = Image.fromarray(marked() * 255).filter(ImageFilter.BoxBlur(1))
    for pixels in (labels * marked()[..., None], confidence * marked(), np.asarray(blurred)):
        assert prepare(mask=image(pixels, name), min_tissue=0.6).coords.tolist() == WHOLE


@pytest.mark.parametrize("name", ["diagnostic-slide-thumb-rgb.png", "wsi-blue-pen.png"])
def test_a_real_thumbnail_is_not_a_mask(name):
    path = shared_slide(f"thumbnails/{name}")
    with Image.open(path) as picture, pytest.raises(InputError, match="picture of a slide"):
        read_mask(str(path), header(*picture.size), 1)


def test_a_real_label_mask_with_sparse_blocks():
    path = shared_slide("label_mask_sparse_tiles.tif")
    coverage = read_mask(str(path), header(3072 * 4, 3968 * 4), 16)
    labelled = tifffile.imread(path, key=2) > 0
    assert np.array_equal(coverage.shares, labelled)

"""Most slides here are drawn as overviews: 8 px to a tile, with tissue on 100 tiles of 900."""

import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageDraw

from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.engine.slides.header import Level
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.tiling.grid import tile_origins
from wsiprof.engine.tiling.overview import Overview, build_overview
from wsiprof.engine.tiling.tissue.find import find_tissue
from wsiprof.settings import Settings

from support import corrupt_block, shared_slide, stained, write_slide

SIDE, SECTION = 240, np.s_[80:160, 80:160]
EXPECTED = {(x, y) for x in range(10, 20) for y in range(10, 20)}
GLASSES = {
    "plain": (243, 243, 243),
    "white": (255, 255, 255),
    "dim": (205, 204, 207),
    "cream": (243, 239, 229),
    "yellowed": (238, 228, 198),
    "bluish": (226, 234, 243),
    "pinkish": (243, 231, 237),
}
#: What each lets through, on white.
STAINS = {
    "H&E": (200, 120, 180),
    "pale H&E": (248, 240, 247),
    "faint counterstain": (238, 240, 248),
    "haematoxylin": (95, 100, 175),
    "DAB": (150, 105, 70),
    "aniline blue": (70, 130, 205),
    "light green": (90, 175, 160),
    "blood": (215, 55, 75),
    "silver": (70, 70, 70),
    "grey": (170, 170, 170),
}
INKS = {
    "green": (40, 130, 90),
    "thin green": (125, 190, 175),
    "blue": (60, 115, 205),
    "navy": (25, 35, 140),
    "black": (25, 25, 25),
    "thin black": (120, 118, 122),
    "red": (200, 30, 30),
    "thin red": (228, 90, 120),
}


def section(stain=STAINS["H&E"], where=SECTION):
    """The share of light that passes, through stain whose amount varies from pixel to pixel."""
    light = np.ones((SIDE, SIDE, 3))
    amount = np.random.default_rng(0).uniform(0.7, 1.3, (SIDE, SIDE, 1))
    light[where] = ((np.array(stain) / 255) ** amount)[where]
    return light


def pen(ink, shape="ellipse", box=(16, 16, 224, 224)):
    layer = Image.new("RGB", (4 * SIDE, 4 * SIDE), "white")
    getattr(ImageDraw.Draw(layer), shape)([4 * edge for edge in box], outline=ink, width=4 * 26)
    return np.asarray(layer.reduce(4)) / 255


def scan(light, glass=GLASSES["plain"], noise=0.5):
    pixels = light * glass + np.random.default_rng(1).normal(0, noise, light.shape)
    return np.rint(pixels).clip(0, 255).astype(np.uint8)


def tiles(pixels, min_tissue=0.1):
    level = Level(0, 28 * pixels.shape[1], 28 * len(pixels), 1, (256, 256))
    origins = tile_origins(level, 224, 0, Overview(pixels, 28, False), min_tissue)
    return {(x, y) for x, y in (origins // 224).tolist()}


@pytest.mark.parametrize("glass", GLASSES)
@pytest.mark.parametrize("stain", STAINS)
def test_every_stain_is_found_on_every_glass(stain, glass):
    pixels = scan(section(STAINS[stain]), GLASSES[glass])
    assert tiles(pixels) == tiles(pixels, min_tissue=0.75) == EXPECTED


@pytest.mark.parametrize("glass", ["plain", "white", "cream"])
@pytest.mark.parametrize("shape", ["ellipse", "rectangle"])
@pytest.mark.parametrize("ink", INKS)
def test_ink_on_glass_is_left_out(ink, shape, glass):
    pixels = scan(section() * pen(INKS[ink], shape), GLASSES[glass])
    assert tiles(pixels) == EXPECTED
    assert tiles(imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(pixels, level=80))) >= EXPECTED
    left_out = find_tissue(pixels).left_out
    assert left_out[7, 30]
    assert not left_out[20:40, 20:40].any()


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("ink", ["green", "blue", "black", "red"])
def test_a_stroke_is_kept_only_where_it_crosses_tissue(ink, opaque):
    light, stroke = section(), np.s_[108:132, 16:224]
    light[stroke] = (1 if opaque else light[stroke]) * np.array(INKS[ink]) / 255
    kept = tiles(scan(light))
    assert {(x, y) for x, y in EXPECTED if 10 < x < 19} <= kept
    assert all(9 <= x <= 20 for x, _ in kept)


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("border", [0, 0.15, np.linspace(0.3, 1, 30)[:, None]])
def test_a_dark_border_is_left_out(border, grey):
    light = section(STAINS["grey" if grey else "H&E"])
    light[:, :30] *= border
    light[-13:] *= np.min(border)
    pixels = scan(light)
    pixels = pixels[..., [1, 1, 1]] if grey else pixels
    assert tiles(pixels) == EXPECTED
    assert find_tissue(pixels).left_out[:, 0].all()


def test_even_tissue_on_a_grey_slide_is_no_pen_mark():
    pixels = np.full((SIDE, SIDE, 3), 243, np.uint8)
    pixels[SECTION] = 150
    assert tiles(pixels) == EXPECTED


def test_the_even_parts_of_tissue_in_a_pens_colour_are_kept():
    light = section(STAINS["aniline blue"])
    light[80:160, 80:120] = np.array(STAINS["aniline blue"]) / 255
    assert tiles(scan(light)) == EXPECTED


@pytest.mark.parametrize("glass", ["plain", "white", "cream"])
def test_fat_is_tissue_through_and_through(glass):
    light, wall = np.ones((SIDE, SIDE, 3)), np.array([251, 243, 248]) / 255
    light[80:160:6, 80:160] = light[80:160, 80:160:6] = wall
    assert tiles(scan(light, GLASSES[glass]), min_tissue=0.5) == EXPECTED


@pytest.mark.parametrize("stain", STAINS)
def test_a_slide_with_no_glass_keeps_its_whole_grid(stain):
    assert len(tiles(scan(section(STAINS[stain], np.s_[:])), min_tissue=0.9)) == 900


@pytest.mark.parametrize("colour", [(200, 100, 170), (240, 215, 230), (200, 30, 30), (40, 130, 90)])
@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (130, 67)])
def test_a_flat_colour_from_edge_to_edge_is_tissue(colour, shape):
    assert find_tissue(np.full((*shape, 3), colour, np.uint8)).mask.all()


@pytest.mark.parametrize("glass", GLASSES)
@pytest.mark.parametrize("vignette", [0, 0.1, 0.3])
def test_blank_glass_gives_nothing(glass, vignette):
    y, x = np.ogrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    light = np.dstack([1 - vignette * (x**2 + y**2) / 2] * 3)
    assert not tiles(scan(light, GLASSES[glass]))


@pytest.mark.parametrize("glass", ["plain", "cream"])
@pytest.mark.parametrize("noise", [1, 2, 5])
def test_noise_is_not_tissue(noise, glass):
    assert not tiles(scan(np.ones((SIDE, SIDE, 3)), GLASSES[glass], noise))
    assert tiles(scan(section(), GLASSES[glass], noise)) == EXPECTED


@pytest.mark.parametrize("fill", [255, 0])
@pytest.mark.parametrize("glass", GLASSES)
def test_unscanned_areas_are_neither_the_glass_nor_tissue(glass, fill):
    pixels = np.full((SIDE, SIDE, 3), fill, np.uint8)
    scanned = np.s_[45:195, 51:190]
    pixels[scanned] = scan(section(STAINS["pale H&E"]), GLASSES[glass])[scanned]
    assert tiles(pixels) == EXPECTED


@pytest.mark.parametrize("glass", GLASSES)
def test_a_thin_margin_of_glass_is_enough_to_measure(glass):
    pixels, scanned = np.full((SIDE, SIDE, 3), 255, np.uint8), np.s_[70:170, 70:170]
    pixels[scanned] = scan(section(), GLASSES[glass], noise=0.3)[scanned]
    assert tiles(pixels) == EXPECTED


def test_faint_even_tissue_on_white_glass_is_not_taken_for_the_glass():
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    ImageDraw.Draw(picture).regular_polygon((120, 120, 100), 7, 10, fill=(238, 240, 248))
    assert tiles(np.asarray(picture)) >= EXPECTED


def test_a_real_scan_that_follows_its_tissue_keeps_little_glass():
    overview = build_overview(read_header(str(shared_slide("aperio_j2k_rgb_tcga.svs"))), 28)
    green = overview.pixels[..., 1]
    assert overview.tissue.mask[green < 200].mean() > 0.99
    assert overview.tissue.mask[(green > 230) & (green < 245)].mean() < 0.3


def test_in_a_dark_field_tissue_is_what_glows():
    pixels = np.full((SIDE, SIDE, 3), 3, np.uint8)
    assert not tiles(pixels)
    pixels[SECTION] = (20, 3, 3)
    pixels[:30] = 255
    assert tiles(pixels) == EXPECTED


def prepare(path, **settings):
    return prepare_slide(SlideRequest(0, str(path), Settings(**settings), 32, 16, 1, None))


@pytest.mark.parametrize("try_blocks", [True, False])
def test_a_damaged_block_on_glass_is_tried_and_is_no_red_ink(try_blocks):
    path = write_slide("a.tiff", np.full((768, 768, 3), 243, np.uint8))
    corrupt_block(path, 4)
    expected = np.zeros((192, 192), bool)
    expected[64:128, 64:128] = True
    overview = build_overview(read_header(str(path)), 4, try_blocks=try_blocks)
    assert np.array_equal(overview.tissue.mask, expected)


def test_the_map_marks_ink_only_where_it_cost_tiles():
    pixels = np.full((768, 768, 3), 243, np.uint8)
    pixels[384:640, 384:640] = stained(256, 256)
    pixels[64:192, 64:704] = INKS["green"]
    path = write_slide("a.tiff", pixels)
    marks = np.frombuffer(zlib.decompress(prepare(path).map.left_out), np.uint8).reshape(192, 192)
    assert marks[16:48, 16:176].all()
    assert not marks[56:].any()
    assert not any(zlib.decompress(prepare(path, min_tissue=0).map.left_out))
    Image.fromarray(np.uint8(pixels[..., 0] != 243) * 255).save("mask.png")
    assert prepare(path, mask="mask.png").map.left_out is None


@pytest.mark.parametrize(
    ("name", "tissue", "others"),
    [
        (
            "diagnostic-slide-thumb-rgb.png",
            [(150, 180), (245, 320), (75, 290), (100, 455), (340, 150)],
            [(440, 30), (300, 35), (140, 45), (50, 470), (458, 330), (200, 521)],
        ),
        ("wsi-blue-pen.png", [(70, 85), (55, 45), (131, 84)], [(165, 70), (155, 120), (160, 30)]),
        ("tcga-green-pen.png", [(250, 500), (400, 80), (300, 250), (60, 40)], []),
    ],
)
def test_real_pens(name, tissue, others):
    mask = find_tissue(
        np.asarray(Image.open(shared_slide(f"thumbnails/{name}")).convert("RGB"))
    ).mask
    shares = [mask[y - 3 : y + 3, x - 3 : x + 3].mean() for x, y in tissue + others]
    assert shares == [1] * len(tissue) + [0] * len(others)

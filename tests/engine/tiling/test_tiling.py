from dataclasses import replace

import numpy as np
import pytest
import tifffile

from wsiprof import InputError
from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.engine.slides.header import Level, SlideHeader
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.slides.scale import choose_scale
from wsiprof.engine.tiling import overview
from wsiprof.settings import Settings

from support import stained, write_slide


def prepare(path, tile_size=100, max_tiles=None, **settings):
    return prepare_slide(
        SlideRequest(0, str(path), Settings(**settings), tile_size, 16, 1, max_tiles)
    )


def header(mpp, downsamples=(1, 4, 16.02)):
    levels = tuple(Level(n, 9000, 9000, d, (256, 256)) for n, d in enumerate(downsamples))
    return SlideHeader("/a.svs", "aperio", levels, mpp, False, 1)


@pytest.mark.parametrize(
    ("mpp", "settings", "level", "read_size"),
    [
        (0.499, {}, 0, 224),
        (0.25, {}, 0, 448),
        (0.263, {"mpp": 0.25}, 0, 224),
        (0.25, {"mpp": 1.0}, 1, 224),
        (0.25, {"mpp": 4.0}, 2, 224),
        (0.25, {"mpp": 2.0}, 1, 448),
        (352.78, {"slide_mpp": 0.25}, 0, 448),
        (None, {"level": 1}, 1, 224),
    ],
)
def test_the_level_and_read_size_follow_the_spacing(mpp, settings, level, read_size):
    scale = choose_scale(header(mpp), Settings(**settings))
    assert (scale.level.index, scale.read_size(224), scale.notice) == (level, read_size, None)


@pytest.mark.parametrize("mpp", [None, 0.00499, 352.78, 29.0])
def test_an_unusable_spacing_is_a_notice_unless_one_was_asked_for(mpp):
    scale = choose_scale(header(mpp), Settings())
    assert (scale.level.index, scale.read_size(224)) == (0, 224)
    assert "level 0" in scale.notice
    for strict in ({"mpp": 0.5}, {"embeddings": "out"}):
        with pytest.raises(InputError, match="too coarse" if mpp == 29 else "--fallback-mpp"):
            choose_scale(header(mpp), Settings(**strict))


@pytest.mark.parametrize(
    ("mpp", "power", "settings", "expected"),
    [
        (None, 40, {}, (0.25, "objective power", 448)),
        (352.78, 20, {"fallback_mpp": 0.25}, (0.5, "objective power", 224)),
        (None, 0, {"fallback_mpp": 0.25}, (0.25, "fallback", 448)),
        (0.5, 40, {"fallback_mpp": 0.25}, (0.5, "stated", 224)),
        (0.25, 40, {"slide_mpp": 0.5}, (0.5, "given", 224)),
    ],
)
def test_a_spacing_comes_from_the_surest_source(mpp, power, settings, expected):
    slide = replace(header(mpp), objective_power=power)
    scale = choose_scale(slide, Settings(embeddings="out", **settings))
    assert (scale.slide_mpp, scale.mpp_source, scale.read_size(224)) == expected
    assert ("overruled" in (scale.notice or "")) == ("slide_mpp" in settings)


def test_stretched_tiles_are_not_embedded():
    slide = replace(header(0.5), stated_mpp_y=0.25)
    with pytest.raises(InputError, match="stretched"):
        choose_scale(slide, Settings(embeddings="out"))
    assert choose_scale(slide, Settings(embeddings="out", slide_mpp=0.5)).slide_mpp == 0.5


@pytest.fixture
def patch_of_tissue(tmp_path):
    pixels = np.full((640, 1000, 3), 243, np.uint8)
    pixels[96:304, 200:432] = stained(232, 208)
    return write_slide(tmp_path / "patch.tiff", pixels, downsamples=(1, 4), compression="zlib")


def test_tiles_are_kept_by_their_share_of_tissue(patch_of_tissue):
    full = [[x, y] for y in (100, 200) for x in (200, 300)]
    assert prepare(patch_of_tissue, min_tissue=0.6).coords.tolist() == full
    assert prepare(patch_of_tissue, min_tissue=0.2).facts.tiles == 6
    assert prepare(patch_of_tissue, min_tissue=0).facts.tiles == 10 * 7


def test_overlap_shortens_the_step(patch_of_tissue):
    coords = prepare(patch_of_tissue, min_tissue=0, overlap=0.25).coords
    assert coords[:3].tolist() == [[0, 0], [75, 0], [150, 0]]


def test_max_tiles_stays_within_few_blocks(tmp_path):
    path = write_slide(tmp_path / "wide.tiff", stained(2048, 512), block=512)
    assert prepare(path, tile_size=128, max_tiles=16).coords.max() < 512


def test_no_tissue_gives_no_tiles_and_a_hint(tmp_path):
    blank = prepare(write_slide(tmp_path / "blank.tiff", np.full((512, 512, 3), 240, np.uint8)))
    assert blank.facts.tiles == 0
    assert "--min-tissue 0" in blank.notices[0]


def test_a_slide_with_no_pyramid_gets_the_same_tiles_piece_by_piece(patch_of_tissue, monkeypatch):
    flat = write_slide("flat.tiff", tifffile.imread(patch_of_tissue), compression="zlib")
    whole = prepare(flat).coords.tolist()
    assert len(whole) >= 6
    monkeypatch.setattr(overview, "_PIECE", 100)
    assert prepare(flat).coords.tolist() == whole


def test_the_overview_has_a_bounded_size(patch_of_tissue, monkeypatch):
    monkeypatch.setattr(overview, "MAX_SIDE", 100)
    assert (
        max(overview.build_overview(read_header(str(patch_of_tissue)), 1).pixels.shape[:2]) <= 100
    )


@pytest.mark.parametrize("block", [(240, 240), (64, 32), (2048, 2048)])
@pytest.mark.parametrize("downsample", [1, 3, 28, 37])
def test_the_overview_from_blocks_is_openslides(block, downsample):
    header = read_header(str(write_slide("a.tiff", stained(2300, 1100), block)))
    ours = overview.build_overview(header, downsample, threads=2)
    theirs = overview.build_overview(header, downsample, try_blocks=False)
    assert ours.from_blocks
    assert np.array_equal(ours.pixels, theirs.pixels)


def test_a_block_that_ends_early_is_damage_and_not_glass():
    path = write_slide("a.tiff", stained(1024, 512))
    whole = prepare(path, tile_size=64).facts.tiles
    with tifffile.TiffFile(path) as file, open(path, "r+b") as raw:  # noqa: PTH123
        raw.seek(file.pages[0].dataoffsets[1] + file.pages[0].databytecounts[1] // 4)
        raw.write(b"\xff\xd9")
    damaged = prepare(path, tile_size=64)
    assert damaged.facts.tiles == whole
    assert "damaged blocks" in damaged.notices[0]

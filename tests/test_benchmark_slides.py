"""The generators in benchmarks/, on a small Aperio slide of glass and coloured tissue."""

import make_slide
import numpy as np
import openslide
import pytest
import repeat_slide
import tifffile

BLOCK = 64
PINK = (200, 90, 160)


def colour_at(slide: openslide.OpenSlide, x: int, y: int) -> np.ndarray:
    return np.asarray(slide.read_region((x, y), 0, (16, 16)))[..., :3].mean(axis=(0, 1))


def test_the_generators_make_large_slides_from_a_sources_tissue(tmp_path):
    source, made, repeated = (str(tmp_path / name) for name in ("a.svs", "b.tiff", "c.svs"))
    pixels = np.full((4 * BLOCK, 4 * BLOCK, 3), 255, np.uint8)
    noise = np.random.default_rng(0).integers(-20, 21, (2 * BLOCK, 4 * BLOCK, 1))
    pixels[2 * BLOCK :] = np.add(PINK, noise)
    tifffile.imwrite(
        source,
        pixels,
        tile=(BLOCK, BLOCK),
        compression="jpeg",
        compressionargs={"outcolorspace": "rgb"},
        description=repeat_slide.aperio_description(4 * BLOCK),
        metadata=None,
    )

    with pytest.raises(SystemExit):  # The default patch lies outside so small a source.
        make_slide.main([source, made])
    patch = ["--patch", "0", "128", "96", "128"]
    make_slide.main([source, made, "--size", "1024", "--block", "128", *patch])
    with openslide.OpenSlide(made) as slide:
        assert slide.level_dimensions == ((1024, 1024), (256, 256), (64, 64))
        assert slide.properties["openslide.level[0].tile-width"] == "128"
        assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(0.5)
        assert colour_at(slide, 0, 0) == pytest.approx([make_slide.GLASS_GREY] * 3, abs=1)
        assert colour_at(slide, 600, 600) == pytest.approx(PINK, abs=5)

    repeat_slide.main([source, repeated, "--size", "1000"])
    with openslide.OpenSlide(repeated) as slide:
        assert slide.level_dimensions == ((1000, 1000), (250, 250), (62, 62))
        assert slide.properties["openslide.vendor"] == "aperio"
        assert float(slide.properties["openslide.mpp-x"]) == 0.25
        for corner in range(0, 1000, BLOCK):
            assert colour_at(slide, corner, corner) == pytest.approx(PINK, abs=5)

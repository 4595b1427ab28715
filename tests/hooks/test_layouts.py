"""What the hooks learn of a slide that a script has opened."""

import openslide
import pytest
import tifffile

from wsiprof.hooks.layouts import from_properties

from support import stained


@pytest.mark.parametrize("flavour", [{}, {"bigtiff": True}])
@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_a_tiffs_codec_is_known(flavour, compression):
    tifffile.imwrite("a.tiff", stained(64, 64), tile=(32, 32), compression=compression, **flavour)
    with openslide.OpenSlide("a.tiff") as slide:
        assert from_properties(slide, 0, "openslide").jpeg is (compression == "jpeg")

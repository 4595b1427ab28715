"""The JPEG 2000 kernels beside OpenJPEG: on a GPU if there is one, and always on the host."""

import shutil
import subprocess
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from codestreams import damaged, decode, encode, picture, subsampled_jpeg2000
from support import needs_gpu, shared_slide

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
SIZES = st.tuples(st.integers(1, 140), st.integers(1, 140))


def assert_as_openjpeg(streams, size, device, irreversible):
    for stream, found in zip(streams, decode(streams, size, device), strict=True):
        error = np.abs(found.astype(int) - imagecodecs.jpeg2k_decode(stream))
        assert error.max() <= irreversible and error.mean() < 0.01


def test_every_block_of_a_tcga_slide(device):
    path = shared_slide("aperio_j2k_rgb_tcga.svs")
    data = path.read_bytes()
    with tifffile.TiffFile(path) as file:
        ranges = [
            zip(p.dataoffsets, p.databytecounts, strict=True) for p in file.pages if p.is_tiled
        ]
        streams = [data[offset : offset + count] for each in ranges for offset, count in each]
    assert len(streams) == 315
    assert_as_openjpeg(streams, (256, 256), device, True)


@settings(max_examples=120)
@given(
    size=SIZES,
    levels=st.integers(0, 6),
    rates=st.sampled_from([[0], [8], [40], [30, 10, 0], [60, 30, 15, 8, 4]]),
    order=st.sampled_from(["LRCP", "RLCP", "RPCL", "PCRL", "CPRL"]),
    block=st.sampled_from([(64, 64), (32, 32), (4, 4), (16, 64), (128, 8)]),
    precinct=st.sampled_from([None, (128, 128), (64, 256)]),
    irreversible=st.booleans(),
    mct=st.booleans(),
)
def test_sizes_levels_layers_orders_and_code_blocks(
    device, size, levels, rates, order, block, precinct, irreversible, mct
):
    options = {"num_resolutions": min(levels + 1, min(size).bit_length()), "progression": order}
    options |= {"quality_layers": rates, "codeblock_size": block, "precinct_size": precinct}
    options |= {"irreversible": irreversible, "mct": mct, "plt": levels % 2}
    streams = [encode(picture(size, seed), "JPEG2000", **options) for seed in range(2)]
    assert_as_openjpeg(streams, size, device, irreversible)


@given(
    size=st.tuples(st.integers(8, 70), st.integers(8, 70)),
    steps=st.sampled_from([(2, 1), (2, 2)]),
    irreversible=st.booleans(),
)
def test_subsampled_ycbcr(device, size, steps, irreversible):
    stream = subsampled_jpeg2000(picture(size), steps, num_resolutions=3, irreversible=irreversible)
    assert_as_openjpeg([stream], size, device, 2 * irreversible)


def test_ycbcr_that_is_not_subsampled(device):
    pixels = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    (found,) = decode([encode(pixels, "JPEG2000")], (128, 128), device, ycbcr=True)
    expected = Image.frombytes("YCbCr", (128, 128), pixels.tobytes()).convert("RGB")
    np.testing.assert_array_equal(found, expected)


@pytest.mark.skipif(not shutil.which("opj_compress"), reason="needs OpenJPEG's opj_compress")
@pytest.mark.parametrize(
    ("flags", "is_taken"),
    [
        *((each, True) for each in ("-SOP -EPH -r 20,5", "-TP R -TLM", "-TP C -PLT -p CPRL")),
        *((each, False) for each in ("-M 1", "-M 4", "-t 32,32", "-d 3,5", "-ROI c=0,U=3")),
        ("-POC T1=0,0,1,3,3,CPRL/T1=3,0,1,6,3,LRCP", False),
    ],
)
def test_rarer_features_are_decoded_or_left_to_the_cpu(device, flags, is_taken):
    Image.fromarray(picture((70, 50))).save("in.ppm")
    command = ["opj_compress", "-i", "in.ppm", "-o", "out.j2k", *flags.split()]
    subprocess.run(command, check=True, capture_output=True)
    streams = [Path("out.j2k").read_bytes()]
    if is_taken:
        assert_as_openjpeg(streams, (70, 50), device, False)
    else:
        assert decode(streams, (70, 50), device) == [None]


def test_a_damaged_stream_is_left_to_the_cpu_or_gets_its_pixels(device):
    size, random = (40, 24), np.random.default_rng(0)
    sound = encode(picture(size), "JPEG2000", num_resolutions=3, quality_layers=[9, 3], mct=1)
    streams = [sound, *(damaged(sound, random, 4) for _ in range(300)), sound]
    found = decode(streams, size, device)
    assert found[0] is not None and found[-1] is not None
    assert sum(image is None for image in found) > 200
    for stream, image in zip(streams, found, strict=True):
        assert image is None or np.array_equal(image, imagecodecs.jpeg2k_decode(stream))

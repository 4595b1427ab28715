"""The JPEG kernels beside libjpeg-turbo: on a GPU if there is one, and always on the host."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsiprof.engine.kernels.codestreams import Unsupported
from wsiprof.engine.kernels.jpeg import decoder
from wsiprof.engine.kernels.jpeg.header import read_header
from wsiprof.engine.slides.jpeg import JpegDecoder

from codestreams import damaged, decode, encode, picture
from support import needs_gpu

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def on_cpu(stream, size, ycbcr=True):
    try:
        return JpegDecoder(None, ycbcr).decode(memoryview(stream), np.empty((*size[::-1], 3), "u1"))
    except ValueError:
        return None


@given(
    size=st.tuples(st.integers(5, 150), st.integers(1, 150)),
    quality=st.sampled_from([30, 70, 90, 100]),
    colours=st.sampled_from(["rgb", "4:4:4", "4:2:2", "4:2:0"]),
    restart=st.sampled_from([0, 1, 7]),
    optimize=st.booleans(),
)
def test_pixels_are_libjpegs_own(device, size, quality, colours, restart, optimize):
    options = {"keep_rgb": True} if colours == "rgb" else {"subsampling": colours}
    options |= {"quality": quality, "restart_marker_blocks": restart, "optimize": optimize}
    streams = [encode(picture(size, seed), "JPEG", **options) for seed in range(3)]
    for stream, found in zip(streams, decode(streams, size, device, colours != "rgb"), strict=True):
        # Noise at full quality has no code for a unit's end, so its pieces hardly fall into step.
        if found is not None or quality < 100 or len(stream) < 1 << 14:
            np.testing.assert_array_equal(found, on_cpu(stream, size, colours != "rgb"))


def test_pieces_that_stay_out_of_step_are_mended_up_to_a_limit(device, monkeypatch):
    monkeypatch.setattr(decoder, "_ROUNDS", 1)
    short, long = (encode(picture((200, 200)), "JPEG", quality=q) for q in (50, 100))
    found = decode([short, long], (200, 200), device)
    np.testing.assert_array_equal(found[0], on_cpu(short, (200, 200)))
    assert found[1] is None


@pytest.mark.parametrize("restart", [0, 3])
def test_a_damaged_stream_is_left_to_the_cpu_or_gets_its_pixels(device, restart):
    size, random = (80, 48), np.random.default_rng(0)
    sound = encode(picture(size), "JPEG", restart_marker_blocks=restart)
    streams = [
        sound,
        *(damaged(sound, random, sound.index(b"\xff\xda")) for _ in range(300)),
        sound,
    ]
    found = decode(streams, size, device)
    assert found[0] is not None and found[-1] is not None
    assert sum(image is None for image in found) > 200
    for stream, image in zip(streams, found, strict=True):
        assert image is None or np.array_equal(image, on_cpu(stream, size))


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"progressive": True}, "not baseline"), ({"qtables": [[300] * 64]}, "do not have 8 bits")],
)
def test_other_kinds_are_refused_with_the_reason(device, options, reason):
    stream = encode(picture((16, 16)), "JPEG", **options)
    assert decode([stream], (16, 16), device) == [None]
    with pytest.raises(Unsupported, match=reason):
        read_header(memoryview(stream), None, True)


def test_a_stream_that_says_it_is_rgb_is_believed_as_on_the_cpu(device):
    stream = encode(picture((16, 16)), "JPEG", keep_rgb=True)
    np.testing.assert_array_equal(decode([stream], (16, 16), device)[0], on_cpu(stream, (16, 16)))

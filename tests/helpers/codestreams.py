"""JPEG and JPEG 2000 streams of many kinds, and decoding them with the GPU's kernels."""

import io
import struct

import numpy as np
import torch
from host_kernels import finder
from PIL import Image

from wsiprof.engine.kernels.codestreams import Unsupported
from wsiprof.engine.kernels.formats import HeaderReader, build_decoder
from wsiprof.engine.slides.blocks import BlockFormat


def picture(size, seed=0):
    """Noise, from faint at the top to the whole range at the bottom, with a blank corner."""
    random, (width, height) = np.random.default_rng(seed), size
    strength = np.linspace(0.02, 1, height)[:, None, None] ** 2
    pixels = random.integers(0, 256, 3) + strength * random.normal(0, 120, (height, width, 3))
    pixels[: height // 3, : width // 2] = 244
    return pixels.clip(0, 255).astype(np.uint8)


def encode(pixels, kind, **options):
    options |= {"no_jp2": True} if kind == "JPEG2000" else {}
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def subsampled_jpeg2000(pixels, steps, **options):
    """Three grey codestreams joined into one, whose packets then go component by component."""
    planes = pixels[..., 0], *(pixels[:: steps[1], :: steps[0], c] for c in (1, 2))
    streams = [encode(plane.copy(), "JPEG2000", progression="CPRL", **options) for plane in planes]
    body = b"".join(stream.partition(b"\xff\x93")[2][:-2] for stream in streams)
    first, components = streams[0], b"\0\3\7\1\1" + bytes([7, *steps]) * 2
    head = first[:4] + b"\0\x2f" + first[6:40] + components + first[45 : first.index(b"\xff\x90")]
    part = struct.pack(">3HI2BH", 0xFF90, 10, 0, 14 + len(body), 0, 1, 0xFF93)
    return head + part + body + b"\xff\xd9"


def decode(streams, size, device="cpu", ycbcr=None):
    """Each stream's pixels, or None where it is left to the CPU."""
    codec = "jpeg" if streams[0].startswith(b"\xff\xd8") else "jpeg2000"
    ycbcr = codec == "jpeg" if ycbcr is None else ycbcr
    read = HeaderReader(BlockFormat(codec, ycbcr, None, stream_of=memoryview), size)
    groups, results = {}, [None] * len(streams)
    for number, stream in enumerate(streams):
        try:
            header, body = read(memoryview(stream))
        except Unsupported:
            continue
        groups.setdefault(header, {})[number] = body
    for header, bodies in groups.items():
        lengths = np.array([len(body) for body in bodies.values()])
        data = torch.tensor(np.concatenate(list(bodies.values())), device=device)
        decoder = build_decoder(header, data.device, finder(device))
        pixels, refused = decoder(data, np.column_stack([lengths.cumsum() - lengths, lengths]))
        for number, image, bad in zip(bodies, pixels.cpu().numpy(), refused.tolist(), strict=True):
            results[number] = None if bad else image
    return results


def damaged(stream, random, first=0):
    """In one of the ways that files go bad, anywhere from byte `first` on."""
    at, count = int(random.integers(first, len(stream))), int(2 ** random.uniform(0, 9))
    before, after = stream[:at], stream[at + count :]
    return [
        before,
        before + after,
        before + random.bytes(count) + after,
        before + bytes(count) + after,
        before + b"\xff" * count + after,
        before + stream[at - min(at, count) :],
        before + bytes([stream[at] ^ 1 << random.integers(8)]) + stream[at + 1 :],
    ][random.integers(7)]

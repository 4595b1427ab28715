"""nvJPEG, through nvImageCodec."""

import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch

from wsiprof.errors import InputError, first_line

# Chroma is interpolated as libjpeg does it. Without this, edges differ by tens of levels.
_OPTIONS = ":fancy_upsampling=1"


@cache
def load_library() -> Any:
    # It complains about each codec that is not installed, though only JPEG is wanted.
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
        return import_module("nvidia.nvimgcodec")
    except (ImportError, RuntimeError) as error:
        extra = "gpu-cu12" if (torch.version.cuda or "").startswith("12") else "gpu"
        raise InputError(
            f"--decode gpu needs nvImageCodec ({first_line(error)}); install wsiprof's"
            f" [{extra}] extra, or use --decode cpu"
        ) from None
    finally:
        os.dup2(saved, 2)
        os.close(saved)


class NvJpeg:
    """One thread's decoder. It works on that thread's current stream."""

    def __init__(self, device: torch.device, cpu_threads: int) -> None:
        self._library = codec = load_library()
        self.device = device
        kinds = codec.BackendKind
        # Given both, the library shares each batch out, and then runs at the slower one's pace.
        self._decoders = [
            codec.Decoder(device.index, cpu_threads, list(map(codec.Backend, allowed)), _OPTIONS)
            for allowed in ([kinds.HW_GPU_ONLY], [kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU])
        ]
        self._images: list[Any] = []
        self._done = torch.cuda.Event(blocking=True)

    def decode(self, jpegs: Sequence[bytes], ycbcr: bool, shape: tuple[int, ...]) -> list[int]:
        """Each image's address on the device, valid until the next call, or 0 if it is bad."""
        codec = self._library
        # nvJPEG takes every stream for YCbCr. Asking for YCbCr gives an RGB stream's own values.
        space = codec.ColorSpec.SRGB if ycbcr else codec.ColorSpec.SYCC
        options = {
            "params": codec.DecodeParams(apply_exif_orientation=False, color_spec=space),
            "cuda_stream": torch.cuda.current_stream().cuda_stream,
        }
        streams = list(map(codec.CodeStream, jpegs))
        reused = self._images[: len(jpegs)] if len(self._images) >= len(jpegs) else None
        images = self._decoders[0].decode(streams, images=reused, **options)
        refused = [number for number, image in enumerate(images) if image is None]
        if refused and len(self._decoders) > 1:
            retried = self._decoders[1].decode([streams[n] for n in refused], **options)
            for number, image in zip(refused, retried, strict=True):
                images[number] = image
            if len(refused) == len(jpegs) and None not in retried:
                del self._decoders[0]  # This card has no JPEG engine, or none for such streams.
        spare = self._images[len(jpegs) :]
        self._images = [image for image in images if image is not None] + spare
        arrays = [None if image is None else image.__cuda_array_interface__ for image in images]
        return [
            array["data"][0] if array and array["shape"] == shape and not array["strides"] else 0
            for array in arrays
        ]

    def wait(self) -> None:
        """Sleep until all that this thread has queued is done."""
        self._done.record()
        self._done.synchronize()

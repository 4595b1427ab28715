"""What the GPU's decoders have in common. Importing it needs no torch."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from wsiprof.engine.slides.header import Ints

if TYPE_CHECKING:
    import torch

#: By its file, its name and the macros that it is built with.
FindKernel = Callable[..., Callable[..., None]]


class Unsupported(Exception):
    """The kernels leave this stream to the CPU, which may find it damaged. The message says why."""


class Decoded(NamedTuple):
    """(images, height, width, 3) levels, and a 1 for each image that is left to the CPU."""

    pixels: "torch.Tensor"
    refused: "torch.Tensor"


class Decoder(Protocol):
    """For streams that have the same header."""

    def __call__(self, data: "torch.Tensor", spans: Ints) -> Decoded:
        """Queues the work. `spans` has the start and the length of what follows each header."""


def segments(stream: memoryview, at: int) -> Iterator[tuple[int, int, int]]:
    """Each marker's code, with its body's start and end. The caller stops at the header's last."""
    while at + 4 <= len(stream) and stream[at] == 0xFF:
        end = at + 2 + (stream[at + 2] << 8 | stream[at + 3])
        if not at + 4 <= end <= len(stream):
            break
        yield stream[at + 1], at + 4, end
        at = end
    raise Unsupported("its header is damaged")


def kernels_beside(
    file: str, find: FindKernel, stage: str, *names: str, **macros: int
) -> list[Callable[..., None]]:
    return [find(Path(file).with_name(f"{stage}.cu"), name, **macros) for name in names]

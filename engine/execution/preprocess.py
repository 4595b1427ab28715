"""From uint8 tiles to the model's input, on the model's device."""

from collections.abc import Callable

import torch
from torch.nn import functional

from wsiprof.engine.kernels.nvrtc import Kernel, KernelError
from wsiprof.engine.kernels.resize import SOURCE, Resizer
from wsiprof.engine.readers.stamp_tiles import RESIZED_MARK
from wsiprof.errors import first_line
from wsiprof.events.facts import Transform


def resize(images: torch.Tensor, size: int, interpolation: str = "bilinear") -> torch.Tensor:
    """(B, 3, H, W) levels from 0 to 255, within about one level of Pillow's antialiased filter."""
    if images.shape[-2:] == (size, size):
        return images
    # CUDA's kernel wants separate planes, and would otherwise copy the floats once more.
    layout = torch.contiguous_format if images.is_cuda else torch.preserve_format
    floats = images.to(torch.float32, memory_format=layout)
    if interpolation == "bilinear":
        resized = functional.interpolate(floats, (size, size), mode="bilinear", antialias=True)
        return resized.round_()
    # Pillow clips the overshoot of its pass along the rows before it goes down the columns. One
    # pass for both would be many levels off at sharp edges.
    for shape in ((images.shape[-2], size), (size, size)):
        floats = functional.interpolate(floats, shape, mode="bicubic", antialias=True)
        floats.round_().clamp_(0, 255)
    return floats


def resize_as_pillow(images: torch.Tensor, size: int, interpolation: str) -> torch.Tensor:
    """Slower than `resize`, for it rounds after each pass as Pillow does, with halves going up."""
    if images.shape[-2:] == (size, size):
        return images
    layout = torch.contiguous_format if images.is_cuda else torch.preserve_format
    floats = images.to(torch.float32, memory_format=layout)
    for shape in ((images.shape[-2], size), (size, size)):
        floats = functional.interpolate(floats, shape, mode=interpolation, antialias=True)
        floats.add_(0.5).floor_().clamp_(0, 255)
    return floats


class Preprocessor:
    """A GPU does it in one kernel, if that can be built there."""

    def __init__(
        self,
        transform: Transform,
        device: torch.device,
        dtype: torch.dtype,
        layout: torch.memory_format,
    ) -> None:
        mean, std = (torch.tensor(v).view(1, 3, 1, 1) for v in (transform.mean, transform.std))
        self._scale = (1 / (255 * std)).to(device)
        self._shift = (-mean / std).to(device)
        self._mark = torch.tensor(RESIZED_MARK, device=device)
        self._transform = transform
        # An odd margin is split as torchvision's CenterCrop splits it.
        margin = round((transform.size - transform.input_size) / 2)
        self._centre = slice(margin, margin + transform.input_size)
        self._device = device
        self._dtype = dtype
        self._layout = layout
        self._shrinker: Resizer | None = None
        self._finisher: Resizer | None = None
        #: Why a GPU does it with torch's operators, which are slower.
        self.kernel_refusal: str | None = None
        try:
            if device.type == "cuda":
                self.use_kernels(lambda name: Kernel(SOURCE, name, device))
        except KernelError as error:
            self.kernel_refusal = first_line(error)

    def use_kernels(self, find: Callable[[str], Callable[..., None]]) -> None:
        transform, shrink, finish = (
            self._transform,
            find("resize_1"),
            find(f"resize_{self._dtype.itemsize}"),
        )
        values = torch.arange(256, device=self._device).expand(3, -1).to(torch.uint8)
        levels = torch.addcmul(self._shift.view(3, 1), values, self._scale.view(3, 1))
        method, rounds = (
            transform.interpolation,
            transform.as_pillow or transform.interpolation == "bicubic",
        )
        self._finisher = Resizer(
            finish, transform.size, self._centre, method, rounds, levels.to(self._dtype)
        )
        if transform.via:
            self._shrinker = Resizer(shrink, transform.via, slice(None), "bicubic", True, values)

    def empty_input(self, batch_size: int) -> torch.Tensor:
        shape = (batch_size, 3, self._transform.input_size, self._transform.input_size)
        return torch.empty(
            shape, dtype=self._dtype, device=self._device, memory_format=self._layout
        )

    def __call__(self, tiles: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """`tiles` is uint8 (B, H, W, 3)."""
        return self.finish(self.shrink(tiles), out)

    def shrink(self, tiles: torch.Tensor) -> torch.Tensor:
        """The part that all the models of a run have in common. It gives (B, H, W, 3) too."""
        if not (via := self._transform.via) or via == tiles.shape[1]:
            return tiles
        if self._shrinker:
            out = tiles.new_empty((len(tiles), via, via, 3)).permute(0, 3, 1, 2)
            shrunk = self._shrinker(tiles, out).permute(0, 2, 3, 1)
        else:
            shrunk = resize_as_pillow(tiles.permute(0, 3, 1, 2), via, "bicubic").permute(0, 2, 3, 1)
        if via > (edge := tiles.shape[1]):
            return shrunk
        # The reader has resized the marked ones. Picking them out would wait for the GPU.
        is_marked = (tiles[:, -1, : len(self._mark)] == self._mark[:edge]).flatten(1).all(dim=1)
        resized = tiles[:, :via, :via].to(shrunk.dtype)
        return torch.where(is_marked.view(-1, 1, 1, 1), resized, shrunk)

    def finish(self, tiles: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        out = self.empty_input(len(tiles)) if out is None else out
        if self._finisher:
            return self._finisher(tiles, out)
        method = resize_as_pillow if self._transform.as_pillow else resize
        images = method(
            tiles.permute(0, 3, 1, 2), self._transform.size, self._transform.interpolation
        )
        # One kernel converts, normalises in fp32 and casts.
        return torch.addcmul(
            self._shift, images[..., self._centre, self._centre], self._scale, out=out
        )

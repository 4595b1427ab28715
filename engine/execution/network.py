"""One encoder on its device, in a precision that can change until the run begins."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch

from wsiprof.engine.encoders.load import Encoder
from wsiprof.engine.execution.fused_vit import (
    SOURCE,
    FindKernel,
    FusedBlocks,
    find_vit,
    uses_only_class_token,
)
from wsiprof.engine.execution.optimise import Forward
from wsiprof.engine.execution.preprocess import Preprocessor
from wsiprof.engine.kernels.nvrtc import Kernel, KernelError
from wsiprof.engine.slides.header import Features, Pixels
from wsiprof.errors import InputError, first_line
from wsiprof.events.facts import Transform

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# What lies between FP8's products is in bf16.
_DTYPES["fp8"] = torch.bfloat16
_FP8_CAPABILITY = (8, 9)
_AUTOCAST = "autocast-"
_LISTED_KEYS = 12


class Network:
    """`output_key` picks the features out of a dict or a tuple.

    If it `fuses`, or is in FP8, a plain ViT in 16 bits runs as `FusedBlocks`. Their kernels are a
    GPU's, unless `find_kernel` gives others.
    """

    def __init__(
        self,
        encoder: Encoder,
        device: torch.device,
        precision: str,
        output_key: str | None = None,
        fuses: bool = False,
        find_kernel: FindKernel | None = None,
    ) -> None:
        self.encoder, self.device, self._key = encoder, device, output_key
        self.module = encoder.module
        if find_kernel is None and device.type == "cuda":
            find_kernel = partial(Kernel, SOURCE, device=device)
        self._find_kernel, self.fuses = find_kernel, fuses
        self._vit: Any = find_vit(self.module) if find_kernel and encoder.from_timm else None
        self._blocks = self._vit.blocks if self._vit else None
        if precision == "fp8" and (lack := self._lack_for_fp8()):
            raise InputError(f"--precision fp8 needs {lack}; choose another precision")
        self._originals: list[tuple[Any, str, torch.Tensor]] = [
            (tensors, name, tensor.data)
            for part in self.module.modules()
            for tensors in (part._parameters, part._buffers)
            for name, tensor in tensors.items()
            if tensor is not None
        ]
        self.precision = ""
        #: Why the kernels of a ViT that was to be fused could not be built.
        self.fusing_refusal: str | None = None
        #: Whether it returns (batch, D), and whether `output_key` picked that. `check` finds out.
        self.gives_features = self.is_keyed = False
        #: A batch size, with what runs such a batch faster.
        self.compiled: tuple[int, Forward] | None = None
        self.for_full_batch: tuple[int, Forward] | None = None
        self.cast(precision)

    def cast(self, precision: str) -> None:
        if precision == self.precision:
            return
        self.precision, number_type = precision, _DTYPES[precision.removeprefix(_AUTOCAST)]
        self._autocast = number_type if precision.startswith(_AUTOCAST) else None
        self._dtype = torch.float32 if self._autocast else number_type
        for tensors, name, original in self._originals:
            tensors[name].data = original
        if self._vit:
            wanted = precision == "fp8" or (self.fuses and self._dtype != torch.float32)
            self._vit.blocks = self._fused() if wanted else self._blocks
        self.module.to(device=self.device, dtype=self._dtype)
        if self._autocast and self.encoder.from_timm:
            # Autocast would round them in just this way, but again for each batch.
            for part in self.module.modules():
                if isinstance(part, torch.nn.Linear | torch.nn.Conv2d):
                    part.to(self._autocast)
        if self.encoder.layout == torch.channels_last:
            for parameter in self.module.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.contiguous(memory_format=self.encoder.layout)
        self.preprocess = self._preprocessor(self.encoder.transform)

    def keep_precision(self) -> None:
        """Frees the weights as they were loaded, which `cast` needs."""
        self._originals, self._blocks = [], None

    @property
    def is_fused(self) -> bool:
        return bool(self._vit) and isinstance(self._vit.blocks, FusedBlocks)

    def _fused(self) -> Any:
        assert self._find_kernel
        self._vit.blocks = None  # Or the GPU would hold two sets of weights for a while.
        kinds = self.precision == "fp8", uses_only_class_token(self.module, self._vit)
        try:
            return FusedBlocks(self._blocks, self.device, self._dtype, *kinds, self._find_kernel)
        except KernelError as error:
            if self.precision != "fp8":
                self.fusing_refusal = first_line(error)
                return self._blocks  # For torch.compile.
            problem = f"cannot build the kernels for FP8: {first_line(error)}"
            raise InputError(f"{problem}; choose another --precision") from None

    def _lack_for_fp8(self) -> str | None:
        if not self._find_kernel:
            return "a GPU"
        if (
            self.device.type == "cuda"
            and torch.cuda.get_device_capability(self.device) < _FP8_CAPABILITY
        ):
            return (
                f"a card such as an L40 or an H100, not {torch.cuda.get_device_name(self.device)}"
            )
        return None if self._vit else "a plain ViT that runs in timm, as most presets do"

    @property
    def faster_ways(self) -> tuple[Literal["compile", "fp8"], ...]:
        """Those that it could still be run in."""
        if self.precision == "fp8" or not self._vit or self.fusing_refusal:
            return ()
        ways: tuple[Literal["compile", "fp8"], ...] = () if self.fuses else ("compile",)
        return ways if self._lack_for_fp8() else (*ways, "fp8")

    def __call__(self, inputs: torch.Tensor) -> Any:
        if self._autocast is None:
            output = self.module(inputs)
        else:
            # A CUDA graph cannot hold autocast's cache.
            with torch.autocast(self.device.type, self._autocast, cache_enabled=False):
                output = self.module(inputs)
        return _unsqueezed(self._pick(output), len(inputs))

    def forward(self, inputs: torch.Tensor) -> Any:
        if self.for_full_batch and len(inputs) == self.for_full_batch[0]:
            return self.for_full_batch[1](inputs)
        return self(inputs)

    def check(self, inputs: torch.Tensor, needs_features: bool) -> Any:
        """The output, once it is known to serve."""
        try:
            output = self(inputs)
        except (torch.OutOfMemoryError, InputError):
            raise
        except Exception as error:
            raise InputError(
                f"the model fails on {inputs.shape[-1]} px tiles in {self.precision}:"
                f" {first_line(error)}; check --tile-size and --precision"
            ) from None
        is_tensor = isinstance(output, torch.Tensor)
        self.gives_features = is_tensor and output.shape[:-1] == (len(inputs),)
        if needs_features and not self.gives_features:
            found = str(tuple(output.shape)) if is_tensor else type(output).__name__
            if parts := _parts(output):
                found += f"; name one of its parts with --output-key: {_listed(parts)}"
            raise InputError(f"embeddings need a model that returns (batch, D), not {found}")
        return output

    @torch.inference_mode()
    def feature_width(self) -> int:
        """From a trial call, which needs no warm-up."""
        return int(self.check(self.preprocess.empty_input(2).normal_(), True).shape[-1])

    @torch.inference_mode()
    def embed(self, pixels: Pixels, transform: Transform | None = None) -> Features:
        """For a few tiles, outside the loop."""
        preprocess = self._preprocessor(transform) if transform else self.preprocess
        output = self.check(preprocess(torch.from_numpy(pixels).to(self.device)), True)
        features: Features = output.float().cpu().numpy()
        return features

    def _preprocessor(self, transform: Transform) -> Preprocessor:
        return Preprocessor(transform, self.device, self._dtype, self.encoder.layout)

    def _pick(self, output: Any) -> Any:
        if self._key is None or not (parts := _parts(output)):
            return output
        if self._key not in parts:
            raise InputError(
                f"the model's output has no part {self._key!r}; give --output-key one of these:"
                f" {_listed(parts)}"
            )
        self.is_keyed = True
        return parts[self._key]


def _parts(output: Any) -> dict[str, Any]:
    """By their keys, the names of their fields, or their positions."""
    if isinstance(output, Mapping):
        return {str(key): part for key, part in output.items()}
    if isinstance(output, tuple | list):
        named = zip(getattr(output, "_fields", ()), output, strict=False)
        return {**dict(named), **{str(number): part for number, part in enumerate(output)}}
    return {}


def _listed(parts: dict[str, Any]) -> str:
    shown = (
        f"{key} {tuple(part.shape)}" if isinstance(part, torch.Tensor) else key
        for key, part in list(parts.items())[:_LISTED_KEYS]
    )
    return ", ".join(shown)


def _unsqueezed(output: Any, tiles: int) -> Any:
    """(batch, D) again, where a model's closing `squeeze()` took off a batch or a D of one."""
    if isinstance(output, torch.Tensor) and output.ndim < 2 and tiles in (1, output.numel()):
        return output.reshape(tiles, -1)
    return output

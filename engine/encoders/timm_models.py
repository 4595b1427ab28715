"""Models that timm builds: by one of its names, or from a hub repository's config.json."""

import difflib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
from torch.nn.modules.module import register_module_module_registration_hook

from wsiprof.engine.encoders import checkpoints, huggingface
from wsiprof.errors import InputError
from wsiprof.presets import PRESETS


@dataclass(frozen=True)
class TimmModel:
    """`name` is what timm builds with no request, and `options` fit it to the input's size.

    `file` is the weights' name in `repo`, where that is not the usual one.
    """

    name: str
    repo: str | None
    file: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    from_registry: bool = True

    @property
    def weight_files(self) -> tuple[str, ...]:
        if self.file is None or self.file == huggingface.WHOLE_WEIGHTS[-1]:
            return huggingface.WHOLE_WEIGHTS
        if not self.file.endswith(".bin"):
            return (self.file,)
        stem = self.file.removesuffix(".bin").replace("open_clip_pytorch", "open_clip")
        return f"{stem}.safetensors", self.file

    def with_random_weights(self) -> Any:
        return timm.create_model(self.name, num_classes=0, **self.options)

    def with_hub_weights(self) -> Any:
        overlay = {}
        if self.repo:
            path = huggingface.fetch_weights(self.repo, self.weight_files)
            overlay = {"source": "", "file": str(path), "custom_load": path.suffix == ".npz"}
        with _load_reports() as reports:
            module = timm.create_model(
                self.name, True, pretrained_cfg_overlay=overlay, num_classes=0, **self.options
            )
        # Without its classifier timm loads loosely, and a repository's config may leave out
        # arguments that its weights need.
        if reports and not self.from_registry:
            checkpoints.check_missing(reports[-1].missing_keys)
            spare = [name for name in reports[-1].unexpected_keys if not checkpoints.is_head(name)]
            checkpoints.check_spare(checkpoints.needed(module, spare, whole=True))
        return module

    def with_file_weights(self, path: str) -> tuple[Any, list[str]]:
        """The model, and the names of the file's tensors that it has no place for."""
        state, module = checkpoints.read_state(path), self.with_random_weights()
        try:
            return module, checkpoints.fit_loosely(module, state)
        except checkpoints.Misfit:
            if not (self.options and hasattr(module, "set_input_size")):
                raise
        # The file may be for the model's own size, and its position embeddings then resampled.
        native: Any = timm.create_model(self.name, num_classes=0)
        spare = checkpoints.fit_loosely(native, state)
        native.set_input_size(img_size=(self.options["img_size"],) * 2)
        return native, spare


def by_name(name: str, input_size: int | None) -> TimmModel:
    try:
        config, exists = timm.models.get_pretrained_cfg(name), timm.is_model(name)
    except RuntimeError:  # An unknown architecture or tag.
        config, exists = None, False
    if not exists:
        known = [*PRESETS, *timm.list_models(), *timm.list_pretrained()]
        close = difflib.get_close_matches(name.lower(), known, n=3)
        hint = f"did you mean {' or '.join(close)}? " if close else ""
        raise InputError(
            f"unknown model {name!r}; {hint}--model takes a preset (see `wsiprof models`), a timm"
            " name, hf-hub:ID, module:factory or none"
        )
    if config is None:
        return TimmModel(name, None)
    resized = config.fixed_input_size and input_size not in (None, config.input_size[-1])
    options = {"img_size": input_size} if resized else {}
    return TimmModel(name, config.hf_hub_id or None, config.hf_hub_filename, options)


def from_repository(repo: str) -> TimmModel:
    config = huggingface.read_config(repo)
    file = config.get("pretrained_cfg", config).get("hf_hub_filename")
    return TimmModel(
        f"local-dir:{huggingface.fetch_config(repo).parent}", repo, file, from_registry=False
    )


@contextmanager
def _load_reports() -> Iterator[list[Any]]:
    """What `load_state_dict` found missing and spare in the modules that are built meanwhile."""
    reports: list[Any] = []

    def note(_: torch.nn.Module, report: Any) -> None:
        reports.append(report)

    with ExitStack() as hooks:

        def watch(parent: torch.nn.Module, *_: object) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(note))

        hooks.enter_context(register_module_module_registration_hook(watch))
        yield reports

"""Building the encoder that the user named, and saying exactly which weights it has."""

import difflib
import hashlib
import importlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch

from wsiprof.config import Settings
from wsiprof.engine import hub
from wsiprof.errors import InputError, first_line
from wsiprof.events.facts import Transform, Weights

SEED = 0
_HUB_PREFIX = "hf-hub:"
_DEFAULT_CONFIG = {
    "input_size": (3, 224, 224),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


@dataclass(frozen=True)
class Encoder:
    module: torch.nn.Module
    weights: Weights
    transform: Transform
    layout: torch.memory_format
    notice: str | None = None
    from_timm: bool = True


def load_encoder(settings: Settings) -> Encoder:
    torch.manual_seed(SEED)
    name = settings.model
    if ":" in name and not name.startswith(_HUB_PREFIX):
        return _from_factory(settings)
    repo, options = _look_up(name, settings.tile_size)

    notice = None
    if settings.weights in ("auto", "pretrained"):
        reason = hub.why_unavailable(repo) if repo else None
        if reason is None:
            try:
                module = timm.create_model(name, pretrained=True, **options)
            except Exception as error:
                reason = first_line(error)
            else:
                revision = hub.cached_revision(repo) if repo else None
                weights = _describe(module, kind="pretrained", source=repo, revision=revision)
                return _encoder(module, weights, settings)
        problem = f"no pretrained weights for {name}: {reason}"
        if settings.weights == "pretrained" or settings.embeddings is not None:
            raise InputError(f"{problem}; give --weights PATH, or --weights random")
        notice = f"{problem}. Seeded random weights are used, which serve for timing only"

    torch.manual_seed(SEED)
    try:
        module = timm.create_model(name, pretrained=False, **options)
    except Exception as error:
        raise InputError(f"cannot build model {name}: {first_line(error)}; check --model") from None
    if settings.weights in ("auto", "random"):
        return _encoder(module, _describe(module, kind="random"), settings, notice)
    _load_file(module, settings.weights)
    return _encoder(module, _describe(module, kind="file", source=settings.weights), settings)


def _look_up(name: str, tile_size: int | None) -> tuple[str | None, dict[str, Any]]:
    """The model's hub repository, if it has one, and the options that make it an encoder."""
    options: dict[str, Any] = {"num_classes": 0}
    if name.startswith(_HUB_PREFIX):
        repo = name.removeprefix(_HUB_PREFIX)
        if reason := hub.why_unavailable(repo):
            raise InputError(f"cannot load {name}: {reason}; check --model")
        return repo, options
    try:
        config, exists = timm.models.get_pretrained_cfg(name), timm.is_model(name)
    except RuntimeError:  # An unknown architecture or tag.
        config, exists = None, False
    if not exists:
        known = timm.list_models() + timm.list_pretrained()
        close = difflib.get_close_matches(name, known, n=3)
        hint = f"did you mean {' or '.join(close)}? " if close else ""
        raise InputError(
            f"unknown model {name!r}; {hint}--model takes a timm name, hf-hub:ID, module:factory"
            " or none"
        )
    if config and config.fixed_input_size and tile_size not in (None, config.input_size[-1]):
        options["img_size"] = tile_size
    return (config.hf_hub_id or None) if config else None, options


def _from_factory(settings: Settings) -> Encoder:
    module_name, _, attribute = settings.model.partition(":")
    sys.path.append(str(Path.cwd()))
    try:
        module = getattr(importlib.import_module(module_name), attribute)()
    except Exception as error:
        raise InputError(
            f"cannot build model {settings.model}: {type(error).__name__}: {first_line(error)};"
            " the module must be importable and its factory take no arguments"
        ) from None
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{settings.model} returned {type(module).__name__}, not a torch module")
    if settings.weights in ("auto", "pretrained", "random"):
        weights = _describe(module, kind="factory", source=settings.model)
    else:
        _load_file(module, settings.weights)
        weights = _describe(module, kind="file", source=settings.weights)
    # Other people's code may call `view`, which needs the ordinary layout.
    encoder = _encoder(module, weights, settings, layout=torch.contiguous_format)
    return replace(encoder, from_timm=False)


def _load_file(module: torch.nn.Module, path: str) -> None:
    try:
        state = timm.models.load_state_dict(path, use_ema=False, weights_only=True)
        # Extra keys are a classifier's, which an encoder drops. Missing ones would stay random.
        missing = module.load_state_dict(state, strict=False).missing_keys
    except Exception as error:
        raise InputError(
            f"cannot load --weights {path} ({type(error).__name__}: {first_line(error)[:80]});"
            " give this model's state dict, as .safetensors or .pt"
        ) from None
    if missing:
        raise InputError(
            f"--weights {path} lacks {len(missing)} of the model's tensors, such as {missing[0]};"
            " check --model"
        )


def _describe(module: torch.nn.Module, **origin: Any) -> Weights:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    parameters = sum(parameter.numel() for parameter in module.parameters())
    return Weights(sha256=digest.hexdigest(), parameters=parameters, **origin)


def _encoder(
    module: torch.nn.Module,
    weights: Weights,
    settings: Settings,
    notice: str | None = None,
    layout: torch.memory_format = torch.channels_last,
) -> Encoder:
    config: dict[str, Any] = {**_DEFAULT_CONFIG, **getattr(module, "pretrained_cfg", {})}
    transform = Transform(
        size=settings.tile_size or config["input_size"][-1],
        mean=tuple(map(float, config["mean"])),
        std=tuple(map(float, config["std"])),
    )
    return Encoder(module.eval(), weights, transform, layout, notice)

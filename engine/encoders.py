"""Building the encoder that the user named, and saying exactly which weights it has."""

import difflib
import hashlib
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import timm
import torch

from wsiprof.config import Settings
from wsiprof.engine import checkpoints, hub, recipes, transformers_models
from wsiprof.engine.pooling import Pooled
from wsiprof.engine.transformers_models import TransformersPooled
from wsiprof.errors import InputError, first_line
from wsiprof.events.facts import Transform, Weights
from wsiprof.presets import IMAGENET, PRESETS, Normalisation, Preset

SEED = 0
_DEFAULT_CONFIG = {"input_size": (3, 224, 224), "mean": IMAGENET.mean, "std": IMAGENET.std}


@dataclass(frozen=True)
class Encoder:
    """`from_timm` is whether only timm's layers run, which can be captured in a CUDA graph."""

    module: torch.nn.Module
    weights: Weights
    transform: Transform
    layout: torch.memory_format
    notice: str | None = None
    from_timm: bool = True


@dataclass(frozen=True)
class _Builders:
    """How one model gets each kind of weights."""

    repo: str | None
    pretrained: Callable[[], torch.nn.Module]
    random: Callable[[], torch.nn.Module]
    from_file: Callable[[str], torch.nn.Module]


def load_encoder(settings: Settings) -> Encoder:
    torch.manual_seed(SEED)
    name = settings.model
    try:
        if name in PRESETS:
            return _from_preset(PRESETS[name], settings)
        if name.startswith(hub.PREFIX):
            repo = name.removeprefix(hub.PREFIX)
            if transformers_models.describes(hub.read_config(repo)):
                return _from_transformers(repo, settings)
            return _from_timm(repo, {}, settings)
        if ":" in name:
            return _from_factory(settings)
        return _from_timm(*_look_up(name, settings.tile_size), settings)
    except hub.Unavailable as error:
        raise InputError(f"cannot load {name}: {error}; check --model") from None
    except checkpoints.Misfit as error:
        raise InputError(f"--weights {settings.weights} {error}; check --model") from None


def _build(builders: _Builders, settings: Settings) -> tuple[Any, Weights, str | None]:
    """The model with the weights that were asked for, and a notice if they are a stand-in."""
    name, repo, notice = settings.model, builders.repo, None
    if settings.weights in ("auto", "pretrained"):
        reason = hub.why_unavailable(repo) if repo else None
        if reason is None:
            try:
                module = builders.pretrained()
            except checkpoints.Misfit as error:
                reason = f"the checkpoint of {repo} {error}"
            except Exception as error:
                reason = hub.explain(repo, error)
            else:
                revision = hub.cached_revision(repo) if repo else None
                weights = _describe(module, kind="pretrained", source=repo, revision=revision)
                return module, weights, None
        problem = f"no pretrained weights for {name}: {reason}"
        if settings.weights == "pretrained" or settings.embeddings is not None:
            raise InputError(f"{problem}; give --weights PATH, or --weights random")
        notice = f"{problem}. Seeded random weights are used, which serve for timing only"

    torch.manual_seed(SEED)
    random = settings.weights in ("auto", "random")
    try:
        module = builders.random() if random else builders.from_file(settings.weights)
    except (InputError, checkpoints.Misfit):
        raise
    except Exception as error:
        raise InputError(f"cannot build model {name}: {first_line(error)}; check --model") from None
    if random:
        return module, _describe(module, kind="random"), notice
    return module, _describe(module, kind="file", source=settings.weights), None


def _from_preset(preset: Preset, settings: Settings) -> Encoder:
    through_transformers = preset.library == "transformers"
    builders = _Builders(
        preset.hub_id,
        partial(transformers_models.with_hub_weights, preset.hub_id)
        if through_transformers
        else partial(recipes.with_hub_weights, preset),
        partial(recipes.with_random_weights, preset),
        partial(recipes.with_file_weights, preset),
    )
    model, weights, notice = _build(builders, settings)
    size = settings.tile_size or preset.size
    if through_transformers and weights.kind == "pretrained":
        module: Pooled = TransformersPooled(model, preset.pooling)
    else:
        module = recipes.pooled(model, preset, size)
    return _pooled_encoder(module, weights, size, preset.normalisation, notice)


def _from_transformers(repo: str, settings: Settings) -> Encoder:
    transformers_models.architecture(repo)  # Refused now, since no choice of weights would help.
    builders = _Builders(
        repo,
        partial(transformers_models.with_hub_weights, repo),
        partial(transformers_models.with_random_weights, repo),
        partial(transformers_models.with_file_weights, repo),
    )
    model, weights, notice = _build(builders, settings)
    size, normalisation, doubt = transformers_models.read_transform(repo)
    if doubt and weights.kind != "random":
        if settings.embeddings is not None:
            raise InputError(f"{doubt}; --embeddings needs it, so fetch it or use module:factory")
        notice = f"{doubt}. ImageNet's is used, which serves for timing only"
    size = settings.tile_size or size
    return _pooled_encoder(TransformersPooled(model), weights, size, normalisation, notice)


def _pooled_encoder(
    module: Pooled, weights: Weights, size: int, normalisation: Normalisation, notice: str | None
) -> Encoder:
    mean, std = (tuple(map(float, values)) for values in (normalisation.mean, normalisation.std))
    transform = Transform(size=size, mean=mean, std=std, pooling=module.pooling)
    from_timm = not isinstance(module, TransformersPooled)
    layout = torch.channels_last if from_timm else torch.contiguous_format
    return Encoder(module.eval(), weights, transform, layout, notice, from_timm)


def _from_timm(repo: str | None, options: dict[str, Any], settings: Settings) -> Encoder:
    create = partial(timm.create_model, settings.model, num_classes=0, **options)

    spare: list[str] = []

    def from_file(path: str) -> torch.nn.Module:
        state = checkpoints.read_state(path)
        module: Any = create(pretrained=False)
        try:
            spare[:] = checkpoints.fit_loosely(module, state)
        except checkpoints.Misfit:
            if not (options and hasattr(module, "set_input_size")):
                raise
            # The file may be for the model's own size, and its position embeddings then resampled.
            module = timm.create_model(settings.model, num_classes=0)
            spare[:] = checkpoints.fit_loosely(module, state)
            module.set_input_size(img_size=(options["img_size"],) * 2)
        return cast(torch.nn.Module, module)

    builders = _Builders(
        repo, partial(create, pretrained=True), partial(create, pretrained=False), from_file
    )
    module, weights, notice = _build(builders, settings)
    return _encoder(module, weights, settings, notice or _unused(settings, spare))


def _unused(settings: Settings, spare: list[str]) -> str | None:
    if not spare:
        return None
    return f"{settings.model} leaves tensors of --weights unused, such as {spare[0]}"


def _look_up(name: str, tile_size: int | None) -> tuple[str | None, dict[str, Any]]:
    """A timm model's hub repository, if it has one, and the options that fit it to the tiles."""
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
    options = {}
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
    notice = None
    if settings.weights in ("auto", "pretrained", "random"):
        weights = _describe(module, kind="factory", source=settings.model)
    else:
        # A factory may keep only a part of the model that the file is for.
        spare = checkpoints.fill(module, checkpoints.read_state(settings.weights))
        notice = _unused(settings, spare)
        weights = _describe(module, kind="file", source=settings.weights)
    # Other people's code may call `view`, which needs the ordinary layout.
    encoder = _encoder(module, weights, settings, notice, layout=torch.contiguous_format)
    return replace(encoder, from_timm=False)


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

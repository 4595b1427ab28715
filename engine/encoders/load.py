"""Building the encoder that the user named, and saying exactly which weights it has."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from wsiprof.engine.encoders import (
    checkpoints,
    huggingface,
    transformers_models,
)
from wsiprof.engine.encoders.model_input import check_patches, choose_transform
from wsiprof.engine.encoders.pooling import Pooled
from wsiprof.engine.encoders.transformers_models import TransformersPooled
from wsiprof.errors import InputError, first_line
from wsiprof.events.facts import Transform, Weights
from wsiprof.presets import HUB_PREFIX, IMAGENET, Normalisation, Preset, find_preset
from wsiprof.settings import Settings

# timm takes seconds to import, so the modules that use it are imported where they are needed.
if TYPE_CHECKING:
    from wsiprof.engine.encoders.timm_models import TimmModel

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
    """How one model gets each kind of weights. Any of `files` in `repo` holds pretrained ones."""

    repo: str | None
    files: Sequence[str]
    pretrained: Callable[[], torch.nn.Module]
    random: Callable[[], torch.nn.Module]
    from_file: Callable[[str], torch.nn.Module]


def load_encoder(settings: Settings, preset: Preset | None = None) -> Encoder:
    """A `preset` stands in for the one that `settings.model` names."""
    torch.manual_seed(SEED)
    name = settings.model
    try:
        if preset := preset or find_preset(name):
            return _from_preset(preset, settings)
        repo = name.removeprefix(HUB_PREFIX)
        if repo != name and transformers_models.describes(huggingface.read_config(repo)):
            return _from_transformers(repo, settings)
        if repo == name and ":" in name:
            return _from_factory(settings)
        from wsiprof.engine.encoders import timm_models

        if repo != name:
            return _from_timm(timm_models.from_repository(repo), settings)
        # The model's own size matters only where no --tile-size is given.
        asked = settings.tile_size and choose_transform(settings, 0, IMAGENET).input_size
        return _from_timm(timm_models.by_name(name, asked), settings)
    except huggingface.Unavailable as error:
        raise InputError(f"cannot load {name}: {error}; check --model") from None
    except checkpoints.Misfit as error:
        raise InputError(f"--weights {settings.weights} {error}; check --model") from None


def _build(builders: _Builders, settings: Settings) -> tuple[Any, Weights, str | None]:
    """The model with the weights that were asked for, and a notice if they are a stand-in."""
    name, repo, notice = settings.model, builders.repo, None
    if settings.weights in ("auto", "pretrained"):
        reason = huggingface.why_unavailable(repo, builders.files) if repo else None
        if reason is None:
            try:
                module = builders.pretrained()
            except checkpoints.Misfit as error:
                reason = f"the checkpoint of {repo} {error}"
            except Exception as error:
                reason = huggingface.explain(repo, error)
            else:
                path = huggingface.cached_weights(repo, builders.files) if repo else None
                revision = path.parent.name if path else None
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
    from wsiprof.engine.encoders import preset_models

    through_transformers = preset.library == "transformers"
    builders = _Builders(
        preset.hub_id,
        preset_models.hub_files(preset),
        partial(transformers_models.with_hub_weights, preset.hub_id)
        if through_transformers
        else partial(preset_models.with_hub_weights, preset),
        partial(preset_models.with_random_weights, preset),
        partial(preset_models.with_file_weights, preset),
    )
    model, weights, notice = _build(builders, settings)
    transform = choose_transform(settings, preset.size, preset.normalisation, preset)
    in_transformers = through_transformers and weights.kind == "pretrained"
    # At another size, timm would resample position embeddings that were resampled once already.
    converts = in_transformers and transform.input_size == preset.size
    if converts and (converted := preset_models.from_transformers(preset, model)):
        model, in_transformers = converted, False
    module = (
        TransformersPooled(model, preset.pooling)
        if in_transformers
        else preset_models.pooled(model, preset, transform.input_size)
    )
    return _stock_encoder(module, weights, transform, settings, notice)


def _from_transformers(repo: str, settings: Settings) -> Encoder:
    transformers_models.architecture(repo)  # Refused now, since no choice of weights would help.
    builders = _Builders(
        repo,
        huggingface.ANY_WEIGHTS,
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
    transform = choose_transform(settings, size, normalisation)
    return _stock_encoder(TransformersPooled(model), weights, transform, settings, notice)


def _from_timm(model: "TimmModel", settings: Settings) -> Encoder:
    spare: list[str] = []

    def from_file(path: str) -> Any:
        module, spare[:] = model.with_file_weights(path)
        return module

    builders = _Builders(
        model.repo, model.weight_files, model.with_hub_weights, model.with_random_weights, from_file
    )
    module, weights, notice = _build(builders, settings)
    notice = notice or _unused(module, spare, settings, whole=True)
    return _stock_encoder(module, weights, _stated_transform(module, settings), settings, notice)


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
        notice = _unused(module, spare, settings, whole=False)
        weights = _describe(module, kind="file", source=settings.weights)
    # Other people's code may call `view`, which needs the ordinary layout.
    layout, transform = torch.contiguous_format, _stated_transform(module, settings)
    return Encoder(module.eval(), weights, transform, layout, notice, from_timm=False)


def _describe(module: torch.nn.Module, **origin: Any) -> Weights:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    parameters = sum(parameter.numel() for parameter in module.parameters())
    return Weights(sha256=digest.hexdigest(), parameters=parameters, **origin)


def _unused(
    module: torch.nn.Module, spare: list[str], settings: Settings, whole: bool
) -> str | None:
    """A notice of a file's tensors that the model has no place for."""
    if needed := checkpoints.needed(module, spare, whole):
        problem = f"{settings.model} has no place for tensors of --weights such as {needed[0]}"
        if settings.embeddings is not None:
            raise InputError(
                f"{problem}, so its embeddings would be wrong; name the file's own model, as a"
                " preset (see `wsiprof models`) or a module:factory"
            )
        return f"{problem}, so it serves for timing only"
    if spare:
        return f"{settings.model} leaves tensors of --weights unused, such as {spare[0]}"
    return None


def _stated_transform(module: torch.nn.Module, settings: Settings) -> Transform:
    config: dict[str, Any] = {**_DEFAULT_CONFIG, **getattr(module, "pretrained_cfg", {})}
    normalisation = Normalisation(config["mean"], config["std"])
    return choose_transform(settings, config["input_size"][-1], normalisation)


def _stock_encoder(
    module: torch.nn.Module,
    weights: Weights,
    transform: Transform,
    settings: Settings,
    notice: str | None,
) -> Encoder:
    """For a model that timm or transformers built, whose layers are known."""
    strict = settings.embeddings is not None and weights.kind != "random"
    notices = notice, check_patches(module, transform, settings, strict)
    if isinstance(module, Pooled):
        transform = msgspec.structs.replace(transform, pooling=module.pooling)
    from_timm = not isinstance(module, TransformersPooled)
    layout = torch.channels_last if from_timm else torch.contiguous_format
    notice = ". ".join(filter(None, notices)) or None
    return Encoder(module.eval(), weights, transform, layout, notice, from_timm)

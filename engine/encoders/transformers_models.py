"""Image models of the transformers library, which is an optional extra."""

import inspect
import math
import os
from typing import Any

import torch

from wsiprof.engine.encoders import checkpoints, huggingface
from wsiprof.engine.encoders.pooling import Pooled
from wsiprof.presets import IMAGENET, Normalisation, Pooling

_PREPROCESSOR = "preprocessor_config.json"
_DEFAULT_SIZE = 224
# Steps of some preprocessors that wsiprof does not take: BGR, and two more normalisations.
_OTHER_STEPS = ("do_flip_channel_order", "rescale_offset", "include_top")


class TransformersPooled(Pooled):
    def __init__(self, backbone: Any, pooling: Pooling | None = None) -> None:
        has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name in backbone.state_dict()
        )
        prefix_tokens = has_class_token + getattr(backbone.config, "num_register_tokens", 0)
        super().__init__(backbone, pooling or ("cls" if has_class_token else "mean"), prefix_tokens)
        # Some models take another size than they were trained on only when asked to.
        asks = "interpolate_pos_encoding" in inspect.signature(backbone.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if asks else {}

    def _features(self, images: torch.Tensor) -> Any:
        return self.backbone(pixel_values=images, **self._options).last_hidden_state


def describes(config: dict[str, Any]) -> bool:
    """Whether a hub repository's config.json is that of a transformers model, and not timm's."""
    return "model_type" in config and "architecture" not in config


def library() -> Any:
    try:
        import transformers
    except ImportError:
        raise huggingface.Unavailable(
            "it is a transformers model, which needs the extra: pip install 'wsiprof[transformers]'"
        ) from None
    # What its loading report would say is checked here, and its bars would cross the screen.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Or it would start a thread that asks the hub to convert a .bin checkpoint.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")
    return transformers


def architecture(repo: str) -> tuple[Any, Any]:
    """The model's class, from transformers itself and never from the repository, and its config."""
    transformers = library()
    stated = huggingface.read_config(repo)
    kind = stated.get("model_type")
    if kind not in transformers.CONFIG_MAPPING or "AutoModel" in stated.get("auto_map", {}):
        raise huggingface.Unavailable(
            f"its model type {kind!r} needs a newer transformers, or the repository's own code,"
            " which is never run (a module:factory can)"
        )
    config = transformers.CONFIG_MAPPING[kind].from_dict(stated)
    model_class = transformers.MODEL_MAPPING.get(type(config), None)
    if getattr(model_class, "main_input_name", None) != "pixel_values":
        raise huggingface.Unavailable(
            f"a {kind} model does not take images alone (a module:factory can wrap it)"
        )
    if hasattr(config, "mask_ratio"):  # A masked autoencoder would hide most of each tile.
        config.mask_ratio = 0.0
    return model_class, config


def with_random_weights(repo: str) -> Any:
    model_class, config = architecture(repo)
    return _without_pooler(model_class(config))


def with_hub_weights(repo: str) -> Any:
    if weights := huggingface.cached_weights(repo):
        return _load(repo, str(weights.parent), weights_only=True)
    name, revision = huggingface.split(repo)
    return _load(repo, name, revision=revision or "main", weights_only=True)


def with_file_weights(repo: str, path: str) -> Any:
    model_class, config = architecture(repo)
    with torch.device("meta"):
        names = list(model_class(config).state_dict())
    # The library itself takes off the prefix that a model with a head gives its backbone.
    names += [f"{model_class.base_model_prefix}.{name}" for name in names]
    state = checkpoints.strip_prefixes(checkpoints.read_state(path), names)
    return _load(repo, None, state_dict=state)


def _load(repo: str, source: str | None, **options: Any) -> Any:
    model_class, config = architecture(repo)
    model, report = model_class.from_pretrained(
        source, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    # The library fills what is missing or misshapen with random values.
    for entry in sorted(report["mismatched_keys"]):
        name = entry if isinstance(entry, str) else entry[0]
        raise checkpoints.Misfit(f"has {name} of another shape than the model's")
    checkpoints.check_missing(sorted(n for n in report["missing_keys"] if "pooler." not in n))
    # A task's head may have any name, so only what is left over inside the backbone counts.
    parts = (model.base_model_prefix, *(name for name, _ in model.named_children()))
    spare = [n for n in report["unexpected_keys"] if n.partition(".")[0] in parts]
    checkpoints.check_spare(sorted(n for n in spare if "mask_token" not in n))
    return _without_pooler(model.float())


def _without_pooler(model: Any) -> Any:
    """A ViT's pooler is a dense layer that is not used here, and that most checkpoints lack."""
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None
    return model


def read_transform(repo: str) -> tuple[int, Normalisation, str | None]:
    """The size and normalisation of the model's preprocessor, and why, if that is a guess."""
    try:
        config, reason = (
            huggingface.read_config(repo, _PREPROCESSOR),
            f"its {_PREPROCESSOR} gives none",
        )
    except huggingface.Unavailable as error:
        config, reason = {}, str(error)
    size = config.get("crop_size") if config.get("do_center_crop", True) else None
    size = size or config.get("size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    size = size if isinstance(size, int) else _DEFAULT_SIZE
    if not config.get("do_normalize", True):
        config |= {"image_mean": 0, "image_std": 1}
    if step := next(filter(config.get, _OTHER_STEPS), None):
        return size, IMAGENET, f"the normalisation of {repo} is not supported: it sets {step}"
    if "image_mean" not in config or "image_std" not in config:
        return size, IMAGENET, f"the normalisation of {repo} is unknown: {reason}"
    # The mean and deviation are stated for levels as this preprocessor rescales them.
    white = 255 * (config.get("rescale_factor") or 1 / 255)
    white = white if config.get("do_rescale", True) else 255
    white = 1 if math.isclose(white, 1, rel_tol=1e-4) else white
    mean, std = (_channels(config[key], white) for key in ("image_mean", "image_std"))
    return size, Normalisation(mean, std), None


def _channels(value: float | list[float], white: float) -> tuple[float, float, float]:
    red, green, blue = value if isinstance(value, list) else [value] * 3
    return red / white, green / white, blue / white

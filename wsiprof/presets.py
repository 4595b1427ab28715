"""Pathology encoders, as data."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

Pooling = Literal["cls", "cls+mean", "mean", "attention"]
Channels = tuple[float, float, float]

HUB_PREFIX = "hf-hub:"


@dataclass(frozen=True)
class Normalisation:
    mean: Channels
    std: Channels


IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_LUNIT = Normalisation((0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464))
_H_OPTIMUS = Normalisation((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
_HALVES = Normalisation((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


@dataclass(frozen=True, kw_only=True)
class Preset:
    """`architecture` and `arguments` are the timm recipe, in which layers go by their names.

    `library` loads the checkpoint on the hub. `cut` names the parts of that checkpoint which the
    recipe leaves out. `size` is the model's input, which is the central `crop` of a tile's edge.
    `patch_size` is the tile that the model's makers cut, in px at 20x. `hub_file` names the weights
    in a repository that has no config.json.
    """

    name: str
    hub_id: str
    hub_file: str | None = None
    architecture: str
    arguments: dict[str, Any] = field(default_factory=dict)
    parameters: int
    features: int
    pooling: Pooling = "cls"
    normalisation: Normalisation = IMAGENET
    size: int = 224
    patch_size: int = 224
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    crop: float = 1.0
    library: Literal["timm", "transformers"] = "timm"
    gated: bool = False
    cut: tuple[str, ...] = ()

    @property
    def needs_recipe(self) -> bool:
        """Whether its timm repository is this very model, which config.json alone gets wrong."""
        return self.library == "timm" and bool(self.arguments) and not self.cut


def default_tile_size(input_size: int, crop: float) -> int:
    """The tile whose crop is the model's input, so that cropping leaves the spacing as it is."""
    return round(input_size / crop)


def _kaiko(
    name: str, architecture: str, parameters: int, features: int, **arguments: Any
) -> Preset:
    return Preset(
        name=f"kaiko-{name}",
        hub_id=f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms",
        architecture=architecture,
        arguments=arguments,
        parameters=parameters,
        features=features,
        normalisation=_HALVES,
        patch_size=256,
    )


_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
_VIRCHOW = {"mlp_ratio": 5.3375, "init_values": 1e-5, **_SWIGLU}

_ALL = (
    Preset(
        name="lunit",
        hub_id="1aurent/vit_small_patch8_224.lunit_dino",
        architecture="vit_small_patch8_224",
        parameters=21_670_272,
        features=384,
        normalisation=_LUNIT,
    ),
    Preset(
        name="phikon",
        hub_id="owkin/phikon",
        architecture="vit_base_patch16_224",
        parameters=85_798_656,
        features=768,
        library="transformers",
    ),
    Preset(
        name="phikon-v2",
        hub_id="owkin/phikon-v2",
        architecture="vit_large_patch16_224",
        arguments={"init_values": 1.0},
        parameters=303_350_784,
        features=1024,
        interpolation="bicubic",
        library="transformers",
    ),
    Preset(
        name="uni",
        hub_id="MahmoodLab/UNI",
        architecture="vit_large_patch16_224",
        arguments={"init_values": 1e-5},
        parameters=303_350_784,
        features=1024,
        patch_size=256,
        gated=True,
    ),
    Preset(
        name="uni2-h",
        hub_id="MahmoodLab/UNI2-h",
        architecture="vit_giant_patch14_224",
        arguments={
            "depth": 24,
            "num_heads": 24,
            "embed_dim": 1536,
            "mlp_ratio": 5.33334,
            "init_values": 1e-5,
            "no_embed_class": True,
            "reg_tokens": 8,
            **_SWIGLU,
        },
        parameters=681_394_176,
        features=1536,
        patch_size=256,
        gated=True,
    ),
    Preset(
        name="virchow",
        hub_id="paige-ai/Virchow",
        architecture="vit_huge_patch14_224",
        arguments=_VIRCHOW,
        parameters=631_229_184,
        features=2560,
        pooling="cls+mean",
        interpolation="bicubic",
        gated=True,
    ),
    Preset(
        name="virchow2",
        hub_id="paige-ai/Virchow2",
        architecture="vit_huge_patch14_224",
        arguments={**_VIRCHOW, "reg_tokens": 4},
        parameters=631_239_424,
        features=2560,
        pooling="cls+mean",
        interpolation="bicubic",
        gated=True,
    ),
    Preset(
        name="gigapath",
        hub_id="prov-gigapath/prov-gigapath",
        architecture="vit_giant_patch14_dinov2",
        arguments={"img_size": 224, "patch_size": 16},
        parameters=1_134_953_984,
        features=1536,
        patch_size=256,
        interpolation="bicubic",
        crop=0.875,
        gated=True,
    ),
    *(
        Preset(
            name=f"h-optimus-{version}",
            hub_id=f"bioptimus/H-optimus-{version}",
            architecture="vit_giant_patch14_reg4_dinov2",
            arguments={"img_size": 224},
            parameters=1_134_774_272,
            features=1536,
            normalisation=_H_OPTIMUS,
            gated=True,
        )
        for version in (0, 1)
    ),
    Preset(
        name="h0-mini",
        hub_id="bioptimus/H0-mini",
        architecture="vit_base_patch14_reg4_dinov2",
        arguments={"img_size": 224, "mlp_ratio": 5.33334, **_SWIGLU},
        parameters=85_739_520,
        features=768,
        normalisation=_H_OPTIMUS,
        interpolation="bicubic",
        gated=True,
    ),
    Preset(
        name="midnight",
        hub_id="kaiko-ai/midnight",
        architecture="vit_giant_patch14_dinov2",
        arguments={"img_size": 224},
        parameters=1_134_769_664,
        features=3072,
        pooling="cls+mean",
        normalisation=_HALVES,
        library="transformers",
    ),
    _kaiko("vits8", "vit_small_patch8_224", 21_670_272, 384),
    _kaiko("vits16", "vit_small_patch16_224", 21_665_664, 384),
    _kaiko("vitb8", "vit_base_patch8_224", 85_807_872, 768),
    _kaiko("vitb16", "vit_base_patch16_224", 85_798_656, 768),
    # Its position embeddings are stored for 518 px, and are resampled for the input.
    _kaiko("vitl14", "vit_large_patch14_reg4_dinov2", 304_370_688, 1024, img_size=518),
    Preset(
        name="gpfm",
        hub_id="majiabo/GPFM",
        hub_file="GPFM.pth",
        architecture="vit_large_patch14_dinov2",
        arguments={"img_size": 224},
        parameters=303_227_904,
        features=1024,
        interpolation="bicubic",
    ),
    Preset(
        name="conch-v1.5",
        hub_id="MahmoodLab/conchv1_5",
        hub_file="pytorch_model_vision.bin",
        architecture="vit_large_patch16_224",
        arguments={"init_values": 1.0},
        parameters=306_109_184,
        features=768,
        pooling="attention",
        size=448,
        patch_size=512,
        gated=True,
    ),
    Preset(
        name="clam-resnet50",
        hub_id="timm/resnet50.tv_in1k",
        architecture="resnet50",
        arguments={"features_only": True, "out_indices": (3,)},
        parameters=8_543_296,
        features=1024,
        pooling="mean",
        patch_size=256,
        cut=("layer4",),
    ),
)

PRESETS = {preset.name: preset for preset in _ALL}


def find_preset(name: str) -> Preset | None:
    """By name, or by a hub id whose config.json lacks a part of the maker's recipe."""
    if not name.startswith(HUB_PREFIX):
        return PRESETS.get(name)
    repo = name.removeprefix(HUB_PREFIX)
    for preset in PRESETS.values():
        if preset.needs_recipe and preset.hub_id.lower() == repo.partition("@")[0].lower():
            return replace(preset, hub_id=repo)
    return None

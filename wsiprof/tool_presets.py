"""How CLAM, TRIDENT and STAMP build the presets that they offer, as data."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from wsiprof.presets import IMAGENET, PRESETS, Preset


@dataclass(frozen=True)
class ToolPreset:
    """`name` is the tool's own for the encoder, and `preset` is ours with the tool's differences.

    The tool resizes a patch to round(size / crop), keeps the central `size`, and normalises. A
    16-bit `precision` is autocast over fp32 weights.
    """

    name: str
    preset: Preset
    precision: Literal["fp32", "fp16", "bf16"]


def _like(
    ours: str, theirs: str, precision: Literal["fp32", "fp16", "bf16"] = "fp32", **differences: Any
) -> ToolPreset:
    return ToolPreset(theirs, replace(PRESETS[ours], **differences), precision)


_CLAM = (
    _like("clam-resnet50", "resnet50_trunc"),
    _like("uni", "uni_v1"),
    _like("conch-v1.5", "conch_v1_5"),
)

_TRIDENT = (
    # timm's recipe for DINO on photographs, whose crop of 0.9 it rounds down to a tile of 248 px.
    _like("lunit", "lunit-vits8", normalisation=IMAGENET, interpolation="bicubic", crop=224 / 248),
    _like("phikon", "phikon"),
    _like("phikon-v2", "phikon_v2", interpolation="bilinear"),
    _like("uni", "uni_v1", "fp16"),
    _like("uni2-h", "uni_v2", "bf16"),
    _like("virchow", "virchow", "fp16"),
    _like("virchow2", "virchow2", "fp16"),
    _like("gigapath", "gigapath", "fp16"),
    _like("h-optimus-0", "hoptimus0", "fp16"),
    _like("h-optimus-1", "hoptimus1", "fp16"),
    _like("h0-mini", "h0-mini", "fp16"),
    _like("midnight", "midnight12k", "fp16", pooling="cls", features=1536),
    *(_like(name, name) for name in PRESETS if name.startswith("kaiko-")),
    _like("gpfm", "gpfm", "fp16"),
    _like("conch-v1.5", "conch_v15", "fp16"),
    _like("clam-resnet50", "resnet50"),
)

_STAMP = (
    _like("uni", "uni"),
    _like("uni2-h", "uni2"),
    _like("virchow", "virchow", pooling="cls", features=1280),
    _like("virchow2", "virchow2", pooling="cls", features=1280),
    _like("gigapath", "gigapath"),
    _like("h-optimus-0", "h-optimus-0"),
    _like("h-optimus-1", "h-optimus-1"),
    _like("conch-v1.5", "conch1_5"),
)

#: By tool, and then by the name of our preset.
TOOL_PRESETS: dict[str, dict[str, ToolPreset]] = {
    tool: {entry.preset.name: entry for entry in entries}
    for tool, entries in (("clam", _CLAM), ("trident", _TRIDENT), ("stamp", _STAMP))
}

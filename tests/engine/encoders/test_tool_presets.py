"""The presets as other tools build them."""

import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import timm
import torch

from wsiprof.engine.encoders.load import load_encoder
from wsiprof.presets import PRESETS, find_preset
from wsiprof.settings import Settings
from wsiprof.tool_presets import TOOL_PRESETS

SMALL = {"depth": 1, "embed_dim": 48, "num_heads": 2, "mlp_ratio": 2}


def load(tool, name):
    preset = TOOL_PRESETS[tool][name].preset
    small = replace(preset, arguments=preset.arguments | SMALL)
    return load_encoder(Settings(model=name, weights="random"), small)


def test_the_tools_differ_from_the_makers_only_here():
    differences = {
        (tool, name): changed
        for tool, entries in TOOL_PRESETS.items()
        for name, entry in entries.items()
        if (
            changed := {k for k, v in asdict(entry.preset).items() if v != asdict(PRESETS[name])[k]}
        )
    }
    assert differences == {
        ("trident", "lunit"): {"normalisation", "interpolation", "crop"},
        ("trident", "phikon-v2"): {"interpolation"},
        ("trident", "midnight"): {"pooling", "features"},
        ("stamp", "virchow"): {"pooling", "features"},
        ("stamp", "virchow2"): {"pooling", "features"},
    }


@pytest.mark.parametrize(
    ("tool", "name", "expected"),
    [
        ("clam", "clam-resnet50", ("resnet50_trunc", "fp32")),
        ("trident", "clam-resnet50", ("resnet50", "fp32")),
        ("trident", "uni2-h", ("uni_v2", "bf16")),
        ("trident", "conch-v1.5", ("conch_v15", "fp16")),
        ("stamp", "uni2-h", ("uni2", "fp32")),
    ],
)
def test_a_tool_has_its_own_name_and_precision(tool, name, expected):
    entry = TOOL_PRESETS[tool][name]
    assert (entry.name, entry.precision) == expected


def test_tridents_lunit_has_timms_transform_for_photographs():
    config = timm.models.get_pretrained_cfg("vit_small_patch8_224.dino")
    transform = load("trident", "lunit").transform
    assert (transform.size, transform.input_size) == (int(224 / config.crop_pct), 224)
    assert (transform.mean, transform.std) == (config.mean, config.std)
    assert transform.interpolation == config.interpolation


def test_a_given_preset_stands_in_for_the_named_one():
    encoder, tiles = load("stamp", "virchow2"), torch.randn(1, 3, 224, 224)
    expected = encoder.module.backbone.forward_features(tiles)[:, 0]
    torch.testing.assert_close(encoder.module(tiles), expected)
    assert encoder.transform.pooling == "cls"


def test_a_preset_is_found_by_name_or_by_hub_id():
    assert find_preset("gpfm") is PRESETS["gpfm"]
    found = find_preset("hf-hub:mahmoodlab/uni@abc")
    assert (found.name, found.hub_id) == ("uni", "mahmoodlab/uni@abc")
    assert find_preset("resnet50") is find_preset("hf-hub:timm/resnet50.tv_in1k") is None


def test_they_need_no_torch():
    script = "import sys, wsiprof.tool_presets; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)

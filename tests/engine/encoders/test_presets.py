"""The presets, and weights from a file."""

import argparse
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file

from wsiprof import InputError
from wsiprof.engine.encoders import preset_models
from wsiprof.engine.encoders.load import load_encoder
from wsiprof.engine.execution.optimise import MIN_GRAPHED_BATCH, graphed
from wsiprof.presets import PRESETS
from wsiprof.settings import Settings

from support import needs_gpu

# Parameters, output size and the mean of red.
PUBLISHED = {
    "lunit": (21_670_272, 384, 0.70322989),
    "phikon": (85_798_656, 768, 0.485),
    "phikon-v2": (303_350_784, 1024, 0.485),
    "uni": (303_350_784, 1024, 0.485),
    "uni2-h": (681_394_176, 1536, 0.485),
    "virchow": (631_229_184, 2560, 0.485),
    "virchow2": (631_239_424, 2560, 0.485),
    "gigapath": (1_134_953_984, 1536, 0.485),
    "h-optimus-0": (1_134_774_272, 1536, 0.707223),
    "h-optimus-1": (1_134_774_272, 1536, 0.707223),
    "midnight": (1_134_769_664, 3072, 0.5),
    "h0-mini": (85_739_520, 768, 0.707223),
    "kaiko-vits8": (21_670_272, 384, 0.5),
    "kaiko-vits16": (21_665_664, 384, 0.5),
    "kaiko-vitb8": (85_807_872, 768, 0.5),
    "kaiko-vitb16": (85_798_656, 768, 0.5),
    "kaiko-vitl14": (304_370_688, 1024, 0.5),
    "gpfm": (303_227_904, 1024, 0.485),
    "conch-v1.5": (306_109_184, 768, 0.485),
    "clam-resnet50": (8_543_296, 1024, 0.485),
}
SMALL = {"depth": 2, "embed_dim": 48, "num_heads": 2, "mlp_ratio": 2}
TILES = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def small(monkeypatch):
    """The presets' own recipes, but narrow and shallow."""
    for name, preset in PRESETS.items():
        if preset.architecture.startswith("vit_"):
            monkeypatch.setitem(PRESETS, name, replace(preset, arguments=preset.arguments | SMALL))


def load(model, weights="random", **settings):
    return load_encoder(Settings(model=model, weights=weights, **settings))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_has_its_published_size(name):
    preset = PRESETS[name]
    model = preset_models.skeleton(preset)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    trunk = getattr(model, "trunk", model)
    if hasattr(trunk, "blocks"):  # They are all alike, and slow on the meta device.
        trunk.blocks = trunk.blocks[:1]
    output = preset_models.pooled(model, preset, 224).eval()(TILES.to("meta"))
    assert (parameters, output.shape[1], preset.normalisation.mean[0]) == PUBLISHED[name]
    assert (preset.parameters, preset.features) == PUBLISHED[name][:2]


@pytest.mark.parametrize("name", PUBLISHED)
def test_random_weights_need_no_hub_and_tell_tiles_apart(small, monkeypatch, name):
    connections = []
    monkeypatch.setattr("socket.getaddrinfo", lambda *address, **_: connections.append(address))
    encoder = load(name, tile_size=64, crop=1)
    first, second = encoder.module(TILES[..., :64, :64])
    assert first.isfinite().all() and (first - second).abs().max() > 1e-3
    assert (encoder.weights.kind, encoder.from_timm, connections) == ("random", True, [])
    assert encoder.transform.pooling == PRESETS[name].pooling
    assert encoder.transform.std == PRESETS[name].normalisation.std


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("gigapath", {}, (256, 224, "bicubic")),
        ("hf-hub:Prov-GigaPath/prov-gigapath", {}, (256, 224, "bicubic")),
        ("gigapath", {"crop": 1, "interpolation": "bilinear"}, (224, 224, "bilinear")),
        ("gigapath", {"tile_size": 128}, (128, 112, "bicubic")),
        ("virchow", {}, (224, 224, "bicubic")),
        ("virchow2", {}, (224, 224, "bicubic")),
        ("phikon-v2", {}, (224, 224, "bicubic")),
        ("uni", {}, (224, 224, "bilinear")),
        ("gpfm", {}, (224, 224, "bicubic")),
        ("kaiko-vitl14", {}, (224, 224, "bilinear")),
        ("lunit", {"crop": 0.903, "interpolation": "bicubic"}, (248, 224, "bicubic")),
        ("test_vit", {"crop": 0.8}, (200, 160, "bilinear")),
        ("test_vit", {"crop": 0.75, "tile_size": 128}, (128, 96, "bilinear")),
        ("torch.nn:Flatten", {"crop": 0.875, "interpolation": "bicubic"}, (256, 224, "bicubic")),
    ],
)
def test_the_tile_is_the_input_over_the_crop(small, name, settings, expected):
    encoder = load(name, **settings)
    transform = encoder.transform
    assert (transform.size, transform.input_size, transform.interpolation) == expected
    assert len(encoder.module(TILES[..., : expected[1], : expected[1]])) == 2
    assert encoder.notice is None


def test_a_tile_that_the_patches_do_not_fill_is_named_or_refused(small):
    for name in ("gigapath", "virchow"):
        save_file(load(name).module.backbone.state_dict(), name)
    assert "make it 252" in load("virchow", "virchow", tile_size=256, embeddings="out").notice
    with pytest.raises(InputError, match=r"ignores 4 px .* 196 px input.* make it 219"):
        load("gigapath", "gigapath", tile_size=224, embeddings="out")
    assert load("gigapath", "gigapath", tile_size=219, embeddings="out").notice is None


def test_a_presets_random_weights_are_seeded(small):
    assert load("virchow").weights == load("virchow").weights


@pytest.mark.parametrize(("name", "registers"), [("virchow", 0), ("virchow2", 4)])
def test_the_mean_is_of_patch_tokens_alone(small, name, registers):
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    options = {"init_values": 0.5, "reg_tokens": registers, "global_pool": "", **layers, **SMALL}
    model = timm.create_model("vit_huge_patch14_224", num_classes=0, **options).eval()
    save_file(model.state_dict(), "w.safetensors")
    tokens = model(TILES)
    expected = torch.cat([tokens[:, 0], tokens[:, -256:].mean(1)], dim=1)
    torch.testing.assert_close(load(name, "w.safetensors").module(TILES), expected)


def test_clam_pools_the_third_stage_of_a_whole_resnet():
    model = timm.create_model("resnet50").eval()
    torch.save(model.state_dict(), "w.pt")
    tiles = TILES[..., :64, :64]
    expected = torch.nn.Sequential(*list(model.children())[:7])(tiles).mean((2, 3))
    torch.testing.assert_close(load("clam-resnet50", "w.pt").module(tiles), expected)


def test_kaikos_own_file_has_dinov2s_names_and_positions_for_518_px(small):
    options = {"init_values": 0.5, "dynamic_img_size": True, **SMALL}
    model = timm.create_model("vit_large_patch14_reg4_dinov2", **options).eval()
    state = model.state_dict()
    state["cls_token"].normal_()
    torch.save(state, "hub.pt")
    position = torch.randn(1, 1, 48)
    state["register_tokens"], state["mask_token"] = state.pop("reg_token"), torch.ones(1, 48)
    state["cls_token"] = state["cls_token"] - position
    state["pos_embed"] = torch.cat([position, state["pos_embed"]], dim=1)
    torch.save(state, "vitl14.pth")
    for file in ("hub.pt", "vitl14.pth"):
        torch.testing.assert_close(load("kaiko-vitl14", file).module(TILES), model(TILES))


def test_gpfms_own_file_has_its_blocks_in_groups(small):
    options = {"init_values": 0.5, "img_size": 224, **SMALL}
    model = timm.create_model("vit_large_patch14_dinov2", **options).eval()
    state = model.state_dict() | {"mask_token": torch.ones(1, 48)}
    grouped = {re.sub(r"blocks\.(\d)", r"blocks.\1.\1", name): t for name, t in state.items()}
    teacher = prefixed("backbone.", grouped) | {"dino_head.mlp.0.weight": torch.ones(1)}
    torch.save({"teacher": teacher}, "GPFM.pth")
    torch.testing.assert_close(load("gpfm", "GPFM.pth").module(TILES), model(TILES))


def vit(**options):
    return timm.create_model("vit_large_patch16_224", **{"init_values": 0.5, **SMALL, **options})


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"args": argparse.Namespace(), "state_dict": prefixed("module.", state)},
        lambda state: {"model": prefixed("_orig_mod.module.", state)},
        lambda state: {
            "student": {name: tensor + 1 for name, tensor in state.items()},
            "teacher": prefixed("module.backbone.", state) | {"module.dino_head.w": torch.ones(1)},
        },
    ],
)
def test_a_wrapped_checkpoint_gives_the_class_token(small, wrap):
    model = vit(num_classes=5).eval()
    torch.save(wrap(model.state_dict()), "w.pth")
    encoder = load("uni", "w.pth")
    torch.testing.assert_close(encoder.module(TILES), model.forward_features(TILES)[:, 0])
    assert (encoder.weights.kind, encoder.weights.source) == ("file", "w.pth")


def test_safetensors_are_known_by_content_and_half_precision_is_widened(small):
    save_file(vit().half().state_dict(), "blob")
    assert load("uni", "blob").module(TILES).dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 1}, "lacks 14 of the model's tensors, such as blocks.1"),
        ({"depth": 3}, "no place for, such as blocks.2"),
        ({"init_values": None}, "lacks 4 .* blocks.0.ls1.gamma"),
        ({"patch_size": 14}, r"pos_embed of shape \(1, 257, 48\), where the model's is \(1, 197"),
    ],
)
def test_another_models_file_is_refused(small, options, message):
    torch.save(vit(**options).state_dict(), "w.pt")
    with pytest.raises(InputError, match=message):
        load("uni", "w.pt")


def test_a_deeper_models_file_is_refused_for_a_timm_name_and_noted_for_a_factory(tmp_path):
    torch.save(timm.create_model("test_vit", depth=7).state_dict(), "w.pt")
    with pytest.raises(InputError, match=r"no place for, such as blocks\.6"):
        load("test_vit", "w.pt")
    (tmp_path / "shallow.py").write_text("import timm\nbuild = lambda: timm.models.test_vit()")
    assert "such as blocks.6" in load("shallow:build", "w.pt", embeddings="out").notice


def test_a_timm_name_takes_a_file_with_other_parts_and_says_so():
    state = timm.create_model("test_resnet", num_classes=0).state_dict()
    odd = {("module." if "layer1" in k else "") + k: torch.atleast_1d(v) for k, v in state.items()}
    extra = {"projector.0.weight": torch.ones(1), "predictor.0.weight": torch.ones(1)}
    torch.save(odd | extra | {"teacher": {"center": torch.ones(1)}}, "w.pt")
    encoder = load("test_resnet", "w.pt", embeddings="out")
    torch.testing.assert_close(encoder.module.state_dict(), state)
    assert "unused, such as projector.0.weight" in encoder.notice


def test_a_file_whose_layers_the_model_lacks_makes_no_embeddings(tmp_path):
    """As UNI's file does in the timm name of its shapes, which has no layer scales."""
    torch.save(timm.create_model("test_vit", init_values=1e-5).state_dict(), "scaled.pt")
    registers = {"reg_token": torch.ones(1, 4, 64)}
    torch.save(timm.create_model("test_vit").state_dict() | registers, "registers.pt")
    (tmp_path / "plain.py").write_text("import timm\nbuild = lambda: timm.models.test_vit()")
    for model in ("test_vit", "plain:build"):
        for file, tensor in (("scaled.pt", "blocks.0.ls1.gamma"), ("registers.pt", "reg_token")):
            assert "timing only" in load(model, file).notice
            with pytest.raises(InputError, match=f"{tensor}, so its embeddings would be wrong"):
                load(model, file, embeddings="out")


@pytest.mark.parametrize("saved_at", [160, 96])
def test_a_timm_names_position_embeddings_are_resampled_for_another_tile_size(saved_at):
    model = timm.create_model("test_vit", img_size=saved_at)
    torch.save(model.state_dict(), "w.pt")
    module = load_encoder(Settings(model="test_vit", weights="w.pt", tile_size=96)).module
    expected = timm.layers.resample_abs_pos_embed(model.pos_embed, [6, 6])
    torch.testing.assert_close(module.pos_embed, expected)
    assert module(torch.zeros(1, 3, 96, 96)).shape == (1, 64)


class Plants:
    def __reduce__(self):
        return open, ("planted", "w")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": {"w": torch.ones(1)}, "extra": Plants()}, "pickled code is never run"),
        ([torch.ones(1)], "no state dict"),
    ],
)
def test_a_file_that_is_not_plain_tensors_is_refused(small, tmp_path, content, message):
    torch.save(content, "w.pt")
    with pytest.raises(InputError, match=message):
        load("uni", "w.pt")
    assert not (tmp_path / "planted").exists()


def test_near_misses_get_a_way_out(small):
    with pytest.raises(InputError, match="did you mean uni2-h"):
        load("UNI2-h")
    with pytest.raises(InputError, match="raise --tile-size"):
        load("uni", tile_size=8)


@needs_gpu
@pytest.mark.parametrize("name", ["uni2-h", "virchow2", "conch-v1.5", "clam-resnet50"])
def test_a_preset_runs_as_a_cuda_graph(small, name):
    model = load(name, tile_size=224).module.cuda().half()
    with torch.inference_mode():
        inputs = torch.randn(MIN_GRAPHED_BATCH, 3, 224, 224, device="cuda").half()
        model(inputs)
        replay, other = graphed(model, inputs), torch.randn_like(inputs)
        assert torch.equal(replay(other), model(other))


def test_the_list_fits_80_columns_and_needs_no_torch():
    script = (
        "import sys; from wsiprof.cli.models import run_models;"
        "run_models(False); print('==='); run_models(True); sys.exit('torch' in sys.modules)"
    )
    text, listed = subprocess.check_output([sys.executable, "-c", script], text=True).split("===")
    assert max(map(len, text.splitlines())) <= 80
    assert "virchow2* 631 M 2560 cls+mean 224 paige-ai/Virchow2" in " ".join(text.split())
    assert "bicubic 0.875 256 224 gigapath" in " ".join(text.split())
    assert all(preset.hub_id in text for preset in PRESETS.values())
    (gigapath,) = (row for row in json.loads(listed) if row["name"] == "gigapath")
    assert [gigapath[k] for k in ("interpolation", "crop", "tile_size")] == ["bicubic", 0.875, 256]
    patches = {row["name"]: row["patch_size"] for row in json.loads(listed)}
    assert [patches[name] for name in ("virchow", "uni", "conch-v1.5")] == [224, 256, 512]
    sizes = {row["name"]: (row["parameters"], row["features"]) for row in json.loads(listed)}
    assert sizes == {name: facts[:2] for name, facts in PUBLISHED.items()}

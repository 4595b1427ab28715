"""The model side. Each test runs on the GPU too, where there is one."""

import os
import shutil

import h5py
import numpy as np
import pytest
import timm
import torch
from PIL import Image

from wsiprof import InputError
from wsiprof.engine.encoders import huggingface
from wsiprof.engine.encoders.load import load_encoder
from wsiprof.engine.execution.preprocess import resize
from wsiprof.events import Ceiling
from wsiprof.settings import Settings

from in_process import embed
from support import (
    events_of,
    needs_gpu,
    openslide_tiles,
    read_embeddings,
    record,
    run_cli,
    shared_slide,
    stained,
    write_slide,
)

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def reference_features(model, tiles, size):
    """An ordinary Pillow and timm loop, sharing no code with the engine."""
    config = model.pretrained_cfg
    images = [np.asarray(Image.fromarray(t).resize((size, size), Image.BILINEAR)) for t in tiles]
    inputs = (np.stack(images) / 255 - config["mean"]) / config["std"]
    with torch.no_grad():
        batches = torch.from_numpy(inputs).permute(0, 3, 1, 2).float().split(4)
        return torch.cat([model.eval()(batch) for batch in batches]).numpy()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("source", [448, 426, 225, 1000, 150])
def test_resizing_is_within_one_level_of_pillow(device, source):
    pixels = np.random.default_rng(0).integers(0, 256, (source, source, 3), np.uint8)
    expected = np.asarray(Image.fromarray(pixels).resize((224, 224), Image.BILINEAR))
    resized = resize(torch.from_numpy(pixels).to(device).permute(2, 0, 1)[None], 224)
    assert np.abs(resized[0].permute(1, 2, 0).cpu().numpy() - expected).max() <= 1


@pytest.fixture(scope="module")
def pretrained():
    if reason := huggingface.why_unavailable("timm/resnet18.a1_in1k"):
        pytest.skip(reason)
    return timm.create_model("resnet18", pretrained=True, num_classes=0)


def test_cmu1_embeddings_match_an_independent_loop(pretrained):
    path, expected = shared_slide("CMU-1-Small-Region.svs"), None
    for reader, workers in (("blocks", 3), ("openslide", 0)):
        model = {"model": "resnet18", "precision": "fp32", "device": None, "batch_size": 4}
        ran = embed(
            path, embeddings=reader, reader=reader, workers=workers, min_tissue=0.8, **model
        )
        features, coords, _ = read_embeddings(f"{reader}/CMU-1-Small-Region.h5")
        if expected is None:
            expected = reference_features(pretrained, openslide_tiles(path, coords, 224), 224)
        assert len(features) == ran.summary.tiles > 30
        np.testing.assert_allclose(features, expected, rtol=0, atol=1e-4)
        weights = ran.run.engine.weights
        assert (weights.kind, len(weights.revision)) == ("pretrained", 40)


def test_clam_resnet50_with_its_real_weights_gives_clams_features():
    if reason := huggingface.why_unavailable("timm/resnet50.tv_in1k"):
        pytest.skip(reason)
    path = shared_slide("CMU-1-Small-Region.svs")
    coords = [(x, y) for x in (768, 1024) for y in (768, 1536, 2304)]
    with h5py.File("clam.h5", "w") as file:
        file["coords"] = coords
        file["coords"].attrs.update(patch_level=0, patch_size=256)
    embed(path, model="clam-resnet50", coords="clam.h5")
    features, _, attributes = read_embeddings("out/CMU-1-Small-Region.h5")
    # CLAM averages the third stage's map, of 256 px tiles that Pillow has shrunk.
    stages = timm.create_model("resnet50.tv_in1k", True, features_only=True, out_indices=(3,))
    stages.register_forward_hook(lambda module, inputs, maps: maps[0].mean((2, 3)))
    expected = reference_features(stages, openslide_tiles(path, coords, 256), 224)
    errors = np.linalg.norm(features - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert (attributes["weights"], features.shape) == ("pretrained", (6, 1024))
    assert errors.max() < 0.01


@pytest.mark.parametrize(
    "flags",
    [
        ["--device", "cpu"],
        pytest.param(["--device", "cuda", "--precision", "fp32"], marks=needs_gpu),
        pytest.param(["--device", "cuda", "--serial-copy", "--workers", 0], marks=needs_gpu),
    ],
)
def test_embeddings_of_several_slides_match_an_independent_loop(tmp_path, flags):
    model = timm.create_model("resnet18", num_classes=0)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    (tmp_path / "slides").mkdir()
    sizes = {"a.1": 64, "a.2": 128, "b": 64}
    for seed, (name, size) in enumerate(sizes.items()):
        write_slide(tmp_path / f"slides/{name}.tiff", stained(500, 400, seed), mpp=32 / size)
    session = record(
        "s.json",
        *("--slide", "slides", "--model", "resnet18", "--weights", "weights.pt", "--tile-size", 64),
        *("--batch-size", 20, "--embeddings", "out", *flags),
    )
    for name, size in sizes.items():
        features, coords, attributes = read_embeddings(f"out/{name}.h5")
        expected = reference_features(
            model, openslide_tiles(f"slides/{name}.tiff", coords, size), 64
        )
        # Resized pixels may differ from Pillow's by one level, and a GPU's default is fp16.
        exact = size == 64 and session.run["engine"]["precision"] == "fp32"
        np.testing.assert_allclose(features, expected, rtol=0, atol=1e-4 if exact else 0.02)
        assert coords.tolist() == sorted(coords.tolist(), key=lambda xy: xy[::-1])
        assert (attributes["weights"], attributes["tiles_planned"]) == ("file", len(coords))
    summary = session.summary
    assert (summary["slides"], len(summary["embeddings"])) == (3, 3)
    assert summary["ceiling_tiles_per_second"] > 0
    assert sum(filter(None, summary["loop_fractions"].values())) == pytest.approx(1)
    assert (summary["stages"]["copy"] is None) == ("cpu" in flags)


def test_random_weights_are_seeded_and_fingerprinted():
    first, again, other = (
        load_encoder(Settings(model=name, weights="random")).weights
        for name in ("resnet10t", "resnet10t", "test_resnet")
    )
    assert first.kind == "random"
    assert first.sha256 == again.sha256 != other.sha256


def test_without_pretrained_weights_only_timing_goes_ahead(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    encoder = load_encoder(Settings(model="test_resnet"))
    assert encoder.weights.kind == "random"
    assert "random weights" in encoder.notice
    for strict in ({"embeddings": "out"}, {"weights": "pretrained"}):
        with pytest.raises(InputError, match="--weights random"):
            load_encoder(Settings(model="test_resnet", **strict))


def test_a_transformer_is_rebuilt_for_another_tile_size():
    encoder = load_encoder(Settings(model="test_vit", weights="random", tile_size=96))
    assert encoder.module(torch.zeros(1, 3, 96, 96)).shape == (1, 64)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "resnet81"}, "did you mean"),
        ({"model": "resnet18.no_such_tag"}, "unknown model"),
        ({"model": "no_such_module:build"}, "ModuleNotFoundError"),
        ({"model": "builtins:dict"}, "not a torch module"),
        ({"model": "test_resnet", "weights": "other.pt"}, "lacks"),
        ({"model": "test_resnet", "weights": "text.pt"}, "cannot load --weights"),
    ],
)
def test_a_bad_model_is_refused(tmp_path, settings, message):
    torch.save({"other": torch.zeros(1)}, "other.pt")
    (tmp_path / "text.pt").write_text("not weights")
    with pytest.raises(InputError, match=message):
        load_encoder(Settings(**settings))


@needs_gpu
@pytest.mark.parametrize("flags", [[], ["--compile"]])
def test_a_cuda_graph_gives_each_batch_its_own_embeddings(slide, flags):
    model = timm.create_model("test_vit", num_classes=0, img_size=64)
    torch.save(model.state_dict(), "weights.pt")
    flags = [*flags, "--model", "test_vit", "--weights", "weights.pt", "--tile-size", 64]
    flags += ["--batch-size", 64, "--precision", "fp32", "--embeddings", "out"]
    record("s.json", "--slide", slide, *flags)
    features, coords, _ = read_embeddings("out/tissue.h5")
    expected = reference_features(model, openslide_tiles(slide, coords, 64), 64)
    np.testing.assert_allclose(features, expected, rtol=0, atol=1e-4)
    assert events_of("s.json", Ceiling)[0].graphed


SQUASH = """
import torch

class Squash(torch.nn.Module):
    def forward(self, x):
        return x.mean((2, 3)) + 100 * torch.compiler.is_compiling()
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiling_is_a_phase_and_serves_the_full_batches(slide, tmp_path):
    (tmp_path / "squash.py").write_text(SQUASH)
    flags = ["--slide", slide, "--model", "squash:Squash", "--device", "cpu", "--compile"]
    summary = record("s.json", *flags, "--embeddings", "out").summary
    features, _, attributes = read_embeddings("out/tissue.h5")
    assert (len(features), (features[:, 0] > 50).sum(), attributes["compiled"]) == (63, 48, True)
    assert summary["phases"]["compile"] * 1000 > summary["stages"]["forward"]["max_ms"]

    broken = {"CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    done = run_cli("record", *flags, env=os.environ | broken)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "drop --compile" in done.stderr

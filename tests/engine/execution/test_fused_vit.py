"""`--compile`'s fused ViT and FP8: on a GPU, and with the kernels compiled for the host."""

from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from host_kernels import finder, host_kernel
from timm.layers import SwiGLUPacked
from timm.models.vision_transformer import VisionTransformer

from wsiprof.engine.checks.precision import PrecisionChoice, cosines
from wsiprof.engine.encoders.load import Encoder
from wsiprof.engine.encoders.pooling import Pooled
from wsiprof.engine.execution.arithmetic import flops_per_tile
from wsiprof.engine.execution.fused_vit import SOURCE
from wsiprof.engine.execution.network import Network
from wsiprof.engine.execution.optimise import MIN_GRAPHED_BATCH, graphed
from wsiprof.engine.kernels.nvrtc import KernelError
from wsiprof.engine.outputs.folder import EmbeddingsFolder, note_overflow
from wsiprof.engine.outputs.hdf5 import Hdf5Layout
from wsiprof.errors import InputError
from wsiprof.events import RunClock
from wsiprof.events.facts import Transform
from wsiprof.presets import IMAGENET
from wsiprof.settings import Settings

from support import needs_gpu, read_embeddings, record, stained

TILES = stained(32, 96).reshape(3, 32, 32, 3)
# Its hidden width of 100 is padded.
GATED = {"mlp_layer": SwiGLUPacked, "act_layer": "silu", "mlp_ratio": 2.5, "reg_tokens": 2}


def vit(**options):
    torch.manual_seed(0)
    shape = {"embed_dim": 80, "depth": 3, "num_heads": 2, "num_classes": 0}
    model = VisionTransformer(32, 8, **shape | options)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(
            float(name.endswith(("norm1.weight", "norm2.weight", "gamma"))), 0.15
        )
    return model.eval()


def network(module, device="cpu", precision="fp32", find=partial(host_kernel, SOURCE)):  # noqa: B008
    transform = Transform(size=32, **vars(IMAGENET))
    encoder = Encoder(module, None, transform, torch.channels_last)
    return Network(
        encoder, torch.device(device), precision, None, True, find if device == "cpu" else None
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("options", "pooling", "precision", "most"),
    [
        ({"init_values": 1}, "cls", "fp16", 0.005),
        ({"qkv_bias": False, "global_pool": "avg"}, None, "fp16", 0.005),
        (GATED, "cls+mean", "bf16", 0.04),
        ({"init_values": 1}, "cls", "fp8", 0.2),
        (GATED, "cls+mean", "fp8", 0.2),
    ],
)
def test_the_fused_model_gives_the_features_of_the_plain_one(
    device, options, pooling, precision, most
):
    model = vit(**options)
    made = network(Pooled(model, pooling, model.num_prefix_tokens) if pooling else model, device)
    exact = made.embed(TILES)
    assert not made.is_fused and cosines(exact[:1], exact[1:2]) < 0.99
    made.cast(precision)
    error = np.linalg.norm(made.embed(TILES) - exact) / np.linalg.norm(exact)
    assert made.is_fused and 0 < error < most
    if device == "cuda":
        with torch.inference_mode():
            assert graphed(made, made.preprocess.empty_input(MIN_GRAPHED_BATCH).normal_())
    made.cast("fp32")
    assert (made.embed(TILES) == exact).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_gelu_is_the_exact_one_to_within_rounding(device):
    inputs = torch.cat([torch.linspace(-12, 12, 4092), torch.tensor([-6e4, -99, 99, 6e4])]).half()
    given = inputs.view(-1, 64).to(device)
    macros = {"WIDTH": 64, "HIDDEN": 64, "GATED": 0, "FP8": 0, "BF16": 0}
    found = torch.empty_like(given)
    finder(device)(SOURCE, "activate", **macros)(32 * len(given), given, found, 0, len(given))
    exact = torch.nn.functional.gelu(inputs.double())
    torch.testing.assert_close(found.cpu().double().view(-1), exact, rtol=2**-11, atol=3e-5)


@pytest.mark.parametrize(
    "model",
    [
        partial(vit, qk_norm=True),
        partial(vit, act_layer="relu"),
        partial(timm.create_model, "test_resnet"),
    ],
)
def test_other_models_are_left_as_they_are_and_have_no_fp8(model):
    assert not network(model(), precision="fp16").is_fused
    with pytest.raises(InputError, match="fp8 needs a plain ViT"):
        network(model(), precision="fp8")


def test_with_no_nvrtc_the_model_is_left_to_torch_compile():
    def find(*_, **__):
        raise KernelError("libnvrtc.so.13: cannot open shared object file")

    made = network(vit(), precision="fp16", find=find)
    assert not (made.is_fused or made.faster_ways) and np.isfinite(made.embed(TILES)).all()
    with pytest.raises(InputError, match="kernels for FP8: libnvrtc"):
        made.cast("fp8")


def test_fp8_is_refused_with_no_gpu():
    with pytest.raises(InputError, match="fp8 needs a GPU"):
        network(vit(), precision="fp8", find=None)


def test_fp8_is_measured_against_fp16_and_keeps_to_its_own_folder():
    made, told = network(vit(), precision="fp8"), []
    choice = PrecisionChoice(Settings(precision="fp8"), made, RunClock(), told.append)
    least = choice.choose(TILES, set())
    choice.report()
    assert 0.98 < least < 0.9999 and (made.precision, told[0].reference) == ("fp8", "fp16")
    with closing(EmbeddingsFolder("out", Hdf5Layout(), {"--precision": "fp16"})):
        note_overflow(Path("out"), "fp16")
        with pytest.raises(InputError, match="was fp16 and is now fp8"):
            EmbeddingsFolder("out", Hdf5Layout(), {"--precision": "fp8"})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_arithmetic_is_counted_whether_fused_or_not(precision):
    made = network(vit(global_pool="avg"), precision=precision)
    tokens, width = 17, 80
    a_block = tokens * 12 * width**2 + 2 * tokens**2 * width
    with torch.inference_mode():
        counted = flops_per_tile(made, made.preprocess.empty_input(2).normal_())
    assert counted == 2 * (3 * a_block + 16 * 8 * 8 * 3 * width)


@needs_gpu
@pytest.mark.parametrize("flags", [["--compile"], ["--precision", "fp8"]])
def test_a_run_saves_with_the_fused_model(slide, flags):
    flags += ["--model", "kaiko-vits16", "--weights", "random", "--embeddings", "out"]
    summary = record("s.json", "--slide", slide, *flags).summary
    stated = read_embeddings("out/tissue.h5")[2]
    assert stated["fp16_cosine"] > 0.9 if "fp8" in flags else stated["fp32_cosine"] > 0.9999
    assert 0 < summary["model_tflops"] < 2 * summary["card_tflops"] and summary["energy_joules"] > 0

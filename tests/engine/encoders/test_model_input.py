"""From a tile to the model's input, and from its output to one row a tile."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from wsiprof import InputError
from wsiprof.engine.encoders.load import Encoder
from wsiprof.engine.execution import cpu
from wsiprof.engine.execution.cuda import CudaRunner
from wsiprof.engine.execution.network import Network
from wsiprof.engine.execution.preprocess import Preprocessor
from wsiprof.events import RunClock
from wsiprof.events.facts import Transform

from support import needs_gpu, openslide_tiles, read_embeddings, record

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
LEVELS = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(
    ("source", "size", "crop"),
    [(448, 224, 1), (150, 224, 1), (256, 256, 0.875), (1000, 256, 0.875), (225, 251, 0.893)],
)
def test_bicubic_and_the_crop_match_torchvision(device, layout, source, size, crop):
    pixels = np.random.default_rng(0).integers(0, 256, (source, source, 3), np.uint8)
    image = Image.fromarray(pixels).resize((size, size), Image.BICUBIC)
    expected = np.asarray(transforms.CenterCrop(224)(image))
    transform = Transform(size=size, crop=crop, resize="antialiased bicubic", **LEVELS)
    preprocess = Preprocessor(transform, torch.device(device), torch.float32, layout)
    inputs = preprocess(torch.from_numpy(pixels).to(device)[None])
    assert inputs.is_contiguous(memory_format=layout)
    errors = np.abs(inputs[0].permute(1, 2, 0).cpu().numpy() - expected).round()
    # A tie that is rounded the other way in both passes makes two levels.
    assert errors.max() <= 2 and (errors > 1).mean() < 1e-4 and errors.mean() < 0.01


class Squeezing(torch.nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.finish, self.calls = finish, 0

    def forward(self, images):
        self.calls += 1
        return self.finish(images).squeeze()


def runner_of(model, device):
    encoder = Encoder(
        model, None, Transform(size=8, **LEVELS), torch.contiguous_format, None, False
    )
    arguments = [network := Network(encoder, torch.device(device), "fp32")], True, RunClock()
    return network, CudaRunner(*arguments, False) if device == "cuda" else cpu.CpuRunner(*arguments)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_squeezed_output_has_a_row_for_each_tile(device, width, batch_size):
    model = Squeezing(lambda images: images[:, :width].mean((2, 3), keepdim=True))
    network, runner = runner_of(model, device)
    assert (network.feature_width(), model.calls) == (width, 1)
    runner.warm_up(batch_size, 8, [batch_size, 1])
    for length in (batch_size, 1):
        pixels = np.random.default_rng(0).integers(0, 256, (length, 8, 8, 3), np.uint8)
        # The second is how `bench` times the model alone.
        for given in (pixels, runner.preload(pixels)):
            runner.submit(SimpleNamespace(pixels=given, indices=range(length)), lambda _: None)
            while not (finished := runner.collect()):
                pass
            assert finished[0].features[0].shape == (length, width)
            np.testing.assert_allclose(
                finished[0].features[0], pixels.mean((1, 2))[:, :width], 1e-5
            )


@pytest.mark.parametrize("finish", [lambda x: x.mean((0, 2, 3)), lambda x: x.mean(3)])
def test_an_output_that_is_not_a_vector_a_tile_is_still_refused(finish):
    with pytest.raises(InputError, match=r"returns \(batch, D\)"):
        runner_of(Squeezing(finish), "cpu")[0].feature_width()


CORNERS = """
import torch

class Corners(torch.nn.Module):
    pretrained_cfg = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}

    def forward(self, x):
        return torch.cat([x[:, :, :1, :1], x[:, :, -1:, -1:]], 1).squeeze()
"""


def test_a_run_crops_larger_tiles_and_ends_on_a_batch_of_one(slide, tmp_path):
    (tmp_path / "corners.py").write_text(CORNERS)
    flags = ["--model", "corners:Corners", "--crop", 0.875, "--precision", "fp32"]
    record("s.json", "--slide", slide, *flags, "--batch-size", 47, "--embeddings", "out")
    features, coords, _ = read_embeddings("out/tissue.h5")
    tiles = openslide_tiles(slide, coords, 256)
    assert len(features) == 48
    np.testing.assert_allclose(features, np.hstack([tiles[:, 16, 16], tiles[:, 239, 239]]), 1e-5)

"""The GPU's kernels: on a GPU if there is one, and always as compiled for the host."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from host_kernels import finder, host_kernel
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from wsiprof.engine.execution.preprocess import Preprocessor
from wsiprof.engine.kernels import nvrtc, resize, scatter
from wsiprof.events.facts import Transform

from support import needs_gpu

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
EDGES = st.integers(2, 90)


def preprocessor(device, dtype, layout=torch.channels_last, **transform):
    transform = Transform(**{"mean": (0, 0, 0), "std": (1 / 255,) * 3, **transform})
    made = Preprocessor(transform, torch.device(device), dtype, layout)
    if device == "cpu":
        made.use_kernels(partial(host_kernel, resize.SOURCE))
    assert made.kernel_refusal is None
    return made


@pytest.mark.parametrize("device", DEVICES)
@given(
    edges=st.tuples(EDGES, st.none() | EDGES, EDGES),
    crop=st.sampled_from([1, 0.875]),
    method=st.sampled_from(["bilinear", "bicubic"]),
    layout=st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_resizing_gives_pillows_very_levels(device, edges, crop, method, layout):
    source, via, size = edges
    tiles = np.random.default_rng(source).integers(0, 256, (2, source, source, 3), np.uint8)
    options = {"size": size, "via": via, "crop": crop, "resize": method, "as_pillow": True}
    ours = preprocessor(device, torch.float16, layout, **options)(
        torch.from_numpy(tiles).to(device)
    )
    for tile, found in zip(tiles, ours.permute(0, 2, 3, 1).cpu().numpy(), strict=True):
        image = Image.fromarray(tile).resize((via or source,) * 2, Image.BICUBIC)
        image = image.resize((size, size), Image.Resampling[method.upper()])
        assert (found == np.asarray(transforms.CenterCrop(len(found))(image))).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("source", [224, 512])
def test_the_kernel_gives_what_torchs_operators_do(device, dtype, source):
    tiles = torch.randint(256, (1, source, source, 3), generator=torch.manual_seed(0)).byte()
    options = {"size": 224, "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3)}
    plain = Preprocessor(Transform(**options), torch.device("cpu"), dtype, torch.channels_last)
    gaps = (preprocessor(device, dtype, **options)(tiles.to(device)).cpu() - plain(tiles)).abs()
    # A near tie may round to the next level, which is 0.02.
    assert gaps.max() < 0.035 and (gaps > 1e-6).float().mean() < 0.002


@pytest.mark.parametrize("device", DEVICES)
def test_rectangles_are_copied_and_the_rest_is_filled(device):
    source = torch.arange(200, dtype=torch.uint8, device=device).view(4, 50)
    target = torch.zeros((5, 60), dtype=torch.uint8, device=device)
    table = [
        [source[1, 2].data_ptr(), target[0, 3].data_ptr(), 40, 3, 35, 2],
        [0, target[4, 0].data_ptr(), 2, 1, 0, 0],
    ]
    scatter.scatter(finder(device), torch.tensor(table, device=device), 3, 50, 60, 255)
    expected = torch.zeros_like(target)
    expected[:3, 3:43] = expected[4, :2] = 255
    expected[:2, 3:38] = source[1:3, 2:37]
    assert torch.equal(target, expected)


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NVRTC")
def test_every_kernel_builds_for_a_gpu_and_is_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sources = sorted(Path(nvrtc.__file__).parent.rglob("*.cu"))
    macros = {"WIDTH": 384, "HIDDEN": 1536, "GATED": 1, "FP8": 1, "BF16": 1}
    macros |= {"THREADS": 64, "PIECE_BYTES": 256}
    built = {nvrtc.build(source, (9, 0), **macros) for source in sources}
    assert all(code.startswith(b"\x7fELF") for code in built) and len(built) == len(sources) > 1
    assert {path.read_bytes() for path in tmp_path.glob("wsiprof/*.cubin")} == built

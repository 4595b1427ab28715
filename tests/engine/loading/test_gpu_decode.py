"""With no GPU, libjpeg stands in for nvJPEG, and the kernel is compiled for the host."""

import os
from contextlib import closing

import imagecodecs
import numpy as np
import pytest
import torch
from host_kernels import host_kernel

from wsiprof.engine.kernels import scatter
from wsiprof.engine.loading.gpu.nvjpeg import NvJpeg
from wsiprof.engine.loading.gpu.reader import DeviceBlockReader
from wsiprof.engine.readers.choose import verified_block_index
from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.plan import plan_reads
from wsiprof.engine.slides.open import read_header
from wsiprof.errors import InputError

from support import (
    corrupt_block,
    needs_gpu,
    openslide_tiles,
    read_embeddings,
    record,
    run_cli,
    shared_slide,
    stained,
    write_slide,
)
from tiff_kinds import retag, write_kind

ON_GPU = torch.cuda.is_available()


class HostDecoder:
    device = torch.device("cpu")

    def decode(self, jpegs, ycbcr, shape):
        self.images = [self._decode(jpeg, ycbcr) for jpeg in jpegs]
        return [0 if image is None else image.ctypes.data for image in self.images]

    def _decode(self, jpeg, ycbcr):
        space = "YCbCr" if ycbcr else "RGB"
        try:
            return imagecodecs.jpeg8_decode(jpeg, colorspace=space, outcolorspace="RGB")
        except imagecodecs.Jpeg8Error:
            return None

    def wait(self):
        pass


@pytest.fixture
def decoder(monkeypatch):
    if ON_GPU:
        return NvJpeg(torch.device("cuda", 0), 2)
    monkeypatch.setattr(scatter, "_kernel", lambda _: host_kernel(scatter.SOURCE, "scatter"))
    return HostDecoder()


def read(path, coords, size, decoder):
    """Each tile's pixels, the rows that failed, and each job's reading."""
    header, origins = read_header(str(path)), np.array(coords)
    index = verified_block_index(header, header.levels[0])
    source = Source(header.path, header.levels[0], size, index.format)
    plan = plan_reads(source, index, origins, batch_size=3, buffers=64, workers=2, gpu=True)
    batches = [
        torch.zeros((3, size, size, 3), dtype=torch.uint8, device=decoder.device)
        for _ in plan.batches
    ]
    failed, readings = set(), []
    with closing(DeviceBlockReader(source, decoder, {})) as reader:
        for number, used in enumerate(plan.job_batches):
            readings.append(reader.read(job := plan.job(number), [batches[n] for n in used]))
            failed |= {
                plan.batches[used[n]][row] for *_, n, row in job.targets[readings[-1].failed]
            }
    tiles = np.zeros((len(coords), size, size, 3), int)
    for rows, batch in zip(plan.batches, batches, strict=True):
        tiles[rows] = batch[: len(rows)].cpu().numpy()
    return tiles, failed, readings


@pytest.mark.parametrize("kind", ["ycbcr", "rgb", "aperio"])
def test_tiles_match_openslide_across_blocks_and_edges(decoder, kind):
    coords = [(0, 0), (50, 21), (-9, -30), (260, 190), (900, 900), (127, 31), (3, 100)]
    if kind == "aperio":
        path, coords = shared_slide("CMU-1-Small-Region.svs"), [(1170, 1180), (2200, 2950)]
    else:
        options = {"compressionargs": {"outcolorspace": "rgb"}} if kind == "rgb" else {}
        path = write_slide("a.tiff", stained(300, 220), (128, 32), **options)
    tiles, failed, readings = read(path, coords, 90, decoder)
    assert not failed
    assert np.abs(tiles - openslide_tiles(path, coords, 90)).max() <= 3 * ON_GPU
    (error,) = [reading.pixel_error for reading in readings if reading.pixel_error]
    assert error[0] <= 3 * ON_GPU


def test_a_corrupt_block_fails_only_the_tiles_on_it(decoder):
    path = write_slide("a.tiff", stained(192, 64), 64)
    corrupt_block(path, 2)
    tiles, failed, _ = read(path, [(0, 0), (60, 0), (100, 0)], 40, decoder)
    assert failed == {2}
    assert tiles[:2].min() > 0


def test_a_decoder_that_gives_other_colours_is_not_trusted(decoder):
    decode = decoder.decode
    decoder.decode = lambda jpegs, ycbcr, shape: decode(jpegs, not ycbcr, shape)
    path = write_slide("a.tiff", stained(128, 64), 64, subsampling=(1, 1))
    _, failed, readings = read(path, [(0, 0), (70, 0)], 40, decoder)
    assert failed == {0, 1}
    assert "differ from the CPU's" in readings[-1].error


@pytest.mark.parametrize(
    ("kind", "tile"), [("grey jpeg", (64, 64)), ("planar jpeg", (64, 64)), ("jpeg", None)]
)
def test_jpeg_in_other_layouts_is_refused(decoder, kind, tile):
    with pytest.raises(
        InputError, match=r"not upright TIFF tiles of interleaved RGB.*--decode cpu"
    ):
        read(write_kind("a.tiff", kind, tile=tile), [(0, 0)], 40, decoder)


def test_a_false_colour_tag_does_not_reach_the_decoder(decoder):
    honest = write_kind("honest.tiff", "jpeg", tile=(64, 64))
    path = retag(write_kind("a.tiff", "jpeg", tile=(64, 64)), PhotometricInterpretation=2)
    tiles, failed, _ = read(path, [(30, 30)], 90, decoder)
    assert not failed
    assert np.abs(tiles - openslide_tiles(honest, [(30, 30)], 90)).max() <= 3 * ON_GPU


def test_it_is_refused_with_no_gpu_or_no_library(slide, tmp_path):
    flags = ["record", "--slide", slide, "--model", "none", "--decode", "gpu", "--out", "s.json"]
    done = run_cli(*flags, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "--decode cpu" in done.stderr
    assert not (tmp_path / "s.json").exists()


@needs_gpu
def test_a_cohort_gets_the_embeddings_of_the_cpu_path(tmp_path):
    (tmp_path / "slides").mkdir()
    for seed, block in enumerate((64, 1024)):
        write_slide(f"slides/{seed}.tiff", stained(1500, 900, seed), block)
    write_slide("slides/2.tiff", stained(300, 300), compression="zlib")
    flags = ["--slide", "slides", "--model", "resnet18", "--weights", "random", "--tile-size", 64]
    flags += ["--batch-size", 64, "--precision", "fp32"]
    record("cpu.json", *flags, "--embeddings", "cpu")
    summary = record("gpu.json", *flags, "--embeddings", "gpu", "--decode", "gpu", code=1).summary
    assert summary["gpu_decode_error"]["max"] <= 3
    assert (summary["failed_slides"], summary["failed_tiles"]) == (1, 0)
    assert "not JPEG" in summary["failures"][0]
    for name in "01":
        expected, actual = (read_embeddings(f"{side}/{name}.h5") for side in ("cpu", "gpu"))
        np.testing.assert_allclose(actual[0], expected[0], rtol=0, atol=2e-3)
        assert actual[2]["decode"] == "gpu"

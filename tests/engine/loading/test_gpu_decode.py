"""Reading slides on a GPU. Where there is none, its kernels are compiled for the host."""

import os
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch
from host_kernels import finder
from pydicom.uid import JPEG2000Lossless
from vendor_formats import write_dicom_level

from wsiprof import events as ev
from wsiprof.cli.doctor import run_doctor
from wsiprof.engine.kernels.formats import build_decoder
from wsiprof.engine.kernels.jpeg.decoder import JpegKernels
from wsiprof.engine.kernels.nvrtc import KernelError
from wsiprof.engine.loading.budget import default_workers
from wsiprof.engine.loading.gpu.reader import Device, DeviceBlockReader
from wsiprof.engine.planning.block_sample import sample_blocks
from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.readers.choose import verified_block_index
from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.plan import plan_reads
from wsiprof.engine.run import gpu_decoding, setup
from wsiprof.engine.slides.open import read_header
from wsiprof.settings import Settings
from wsiprof.units import MS

from codestreams import encode, subsampled_jpeg2000
from in_process import embed
from support import (
    corrupt_block,
    needs_gpu,
    read_embeddings,
    record,
    run_cli,
    shared_slide,
    stained,
    write_slide,
)
from tiff_kinds import retag, write_kind, write_streams
from vendor_slides import blocks_of

ON_GPU = torch.cuda.is_available()
PLACE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
COORDS = [(0, 0), (50, 21), (-9, -30), (200, 150), (900, 900), (127, 31), (3, 100), (64, 64)]
PIXELS = stained(256, 192)


def jpeg(pixels, **options):
    return encode(pixels, "JPEG", **options)


def jpeg2000(pixels, **options):
    return encode(pixels, "JPEG2000", num_resolutions=3, **options)


def streams_of(encoder):
    return list(blocks_of(PIXELS, (64, 64), encoder).values())


def tiff_of(streams, **options):
    return write_streams("a.tiff", streams, (190, 250, 3), (64, 64), **options)


def dicom_of(encoder, **options):
    return write_dicom_level(Path("a.dcm"), (250, 190), (64, 64), streams_of(encoder), **options)


def planned(path, coords=COORDS, size=90):
    header = read_header(str(path))
    index = verified_block_index(header, header.levels[0])
    source = Source(header.path, header.levels[0], size, index.format)
    return plan_reads(
        source, index, np.array(coords), batch_size=3, buffers=64, workers=2, gpu=True
    )


def read(plan, reader, place):
    """Each tile's pixels, and the tiles that failed."""
    shape, failed = (3, plan.size, plan.size, 3), set()
    batches = [torch.zeros(shape, dtype=torch.uint8, device=place) for _ in plan.batches]
    buffers = [each.numpy() for each in batches] if isinstance(reader, BlockReader) else batches
    with closing(reader):
        for number, used in enumerate(plan.job_batches):
            reading = reader.read(job := plan.job(number), [buffers[n] for n in used])
            failed |= {plan.batches[used[n]][row] for *_, n, row in job.targets[reading.failed]}
    tiles = np.zeros((len(plan.job_of_tile), *shape[1:]), int)
    for rows, batch in zip(plan.batches, batches, strict=True):
        tiles[rows] = batch[: len(rows)].cpu().numpy()
    return tiles, failed


def assert_as_on_the_cpu(path, coords=COORDS, left=0, failed=(), levels=0):
    plan, device = planned(path, coords), Device(PLACE, finder(PLACE.type), 2, lambda *_: None)
    header, source = sample_blocks(plan).header, plan.job(0).source
    device.decoders[header] = build_decoder(header, PLACE, device.find)
    ours = read(plan, reader := DeviceBlockReader(source, device), PLACE)
    theirs = read(plan, BlockReader(source), "cpu")
    assert ours[1] == theirs[1] == set(failed)
    assert np.abs(np.delete(ours[0] - theirs[0], list(failed), axis=0)).max() <= levels
    assert reader.left_to_cpu == left


SLIDES = {
    "ycbcr": lambda: write_slide("a.tiff", stained(300, 220), (128, 32)),
    "rgb": lambda: write_slide("a.tiff", PIXELS, 64, compressionargs={"outcolorspace": "rgb"}),
    "false tag": lambda: retag(
        write_kind("a.tiff", "jpeg", tile=(64, 64)), PhotometricInterpretation=2
    ),
    "gaps": lambda: tiff_of([*streams_of(jpeg)[:1], b"", *streams_of(jpeg)[2:]]),
    "jpeg 2000": lambda: tiff_of(streams_of(jpeg2000), compression=33005, photometric="rgb"),
    "subsampled jpeg 2000": lambda: tiff_of(
        streams_of(lambda pixels: subsampled_jpeg2000(pixels, (2, 1), num_resolutions=3)),
        compression=33003,
        photometric="rgb",
        description="Aperio Image Library",
    ),
    "dicom": lambda: dicom_of(jpeg),
    "dicom jpeg 2000": lambda: dicom_of(
        jpeg2000, syntax=JPEG2000Lossless, PhotometricInterpretation="RGB"
    ),
    "dicom in fragments": lambda: dicom_of(jpeg, fragments=3),
}


@pytest.mark.parametrize("kind", SLIDES)
def test_tiles_are_the_cpus_across_blocks_and_edges(kind):
    assert_as_on_the_cpu(SLIDES[kind]())


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "aperio_j2k_rgb_tcga.svs"])
def test_scanners_own_blocks(name):
    assert_as_on_the_cpu(shared_slide(name), [(1170, 1180), (2200, 2950)], levels="j2k" in name)


def test_odd_blocks_go_to_the_cpu_and_damaged_ones_fail_their_own_tiles():
    streams = streams_of(jpeg)
    streams[0] = jpeg(PIXELS[:64, :64], progressive=True)
    streams[1] = streams[1][:-2] + bytes(9) + streams[1][-2:]
    streams[11] = streams[11][:-150]
    assert_as_on_the_cpu(tiff_of(streams), left=3, failed=[3, 4])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: write_kind("a.tiff", "grey jpeg", tile=(64, 64)), "not upright tiles"),
        (lambda: write_kind("a.tiff", "planar jpeg", tile=(64, 64)), "not upright tiles"),
        (lambda: write_kind("a.tiff", "jpeg", tile=None), "not upright tiles"),
        (lambda: write_slide("a.tiff", PIXELS, compression="zlib"), "neither JPEG nor"),
        (lambda: tiff_of(streams_of(lambda each: jpeg(each, optimize=True))), "share their tables"),
    ],
)
def test_why_a_slide_is_not_for_the_gpu(make, reason):
    sample = sample_blocks(planned(make()))
    assert sample.header is None and reason in sample.refusal and sample.tile_ns > 0


@pytest.mark.parametrize(
    ("workers", "rate", "enough"), [(15, 3100, True), (15, 3900, False), (3, 3100, False)]
)
def test_whether_the_cores_keep_up_with_the_usual_job(workers, rate, enough):
    assert gpu_decoding.cores_keep_up(3 * MS, workers, rate) == enough


def test_options_about_the_cpus_reading_keep_auto_there():
    assert Settings().may_decode_on_gpu and Settings(like="clam", decode="gpu").may_decode_on_gpu
    for options in ({"like": "clam"}, {"check_against": "x"}, {"supertile": 2}, {"decode": "cpu"}):
        assert not Settings(**options).may_decode_on_gpu


@pytest.fixture
def machine(monkeypatch):
    """One with a GPU that has `free` bytes, and with cores that cannot keep up."""

    class Stand(Device):
        free, find_kernel = 1 << 40, staticmethod(finder("cpu"))

        def free_bytes(self):
            return self.free

    def device(self):
        return Stand(torch.device("cpu"), Stand.find_kernel, 1, lambda *_: None, self._tell)

    (made := cached_property(device)).__set_name__(gpu_decoding.GpuDecoding, "_device")
    monkeypatch.setattr(gpu_decoding.GpuDecoding, "_device", made)
    monkeypatch.setattr(gpu_decoding, "_WORKERS_YIELD", 0)
    request = setup.slide_request
    monkeypatch.setattr(
        setup, "slide_request", lambda *a, **k: replace(request(*a, **k), has_gpu=True)
    )
    return Stand


def write_cohort():
    Path("slides").mkdir()
    for number, codec in enumerate(["jpeg", "zlib", "jpeg2000", "jpeg", "jpeg"]):
        write_slide(f"slides/{number}.tiff", stained(400, 300, number), 64, compression=codec)
    corrupt_block("slides/4.tiff", 8)


def assert_same_embeddings(tolerance=0):
    for name, way in enumerate(["gpu", "cpu", "gpu", "gpu"]):
        expected, actual = (read_embeddings(f"{side}/{name}.h5") for side in ("cpu", "out"))
        np.testing.assert_allclose(actual[0], expected[0], rtol=0, atol=tolerance)
        np.testing.assert_array_equal(actual[1], expected[1])
        assert (expected[2]["decode"], actual[2]["decode"]) == ("cpu", way)


def test_a_mixed_cohort_is_decoded_slide_by_slide_where_it_can_be(machine):
    write_cohort()
    embed("slides", embeddings="cpu", decode="cpu", batch_size=8)
    ran = embed("slides", workers=None, batch_size=8)
    assert_same_embeddings()
    assert (ran.run.engine.decode, ran.run.engine.workers) == ("gpu", 2)
    assert [slide.workers for slide in ran.run.slides] == [2, default_workers("cpu"), 2, 2, 2]
    assert (ran.summary.gpu_decode_error["max"], ran.summary.failed_tiles) == (0, 1)
    assert any("1.tiff and its like, as it is neither" in line for line in ran.summary.notices)
    # Files from either way may share a folder.
    Path("out/0.h5").unlink()
    assert embed("slides/0.tiff", resume=True, decode="cpu").statuses == {"0": "done"}


def test_few_workers_that_were_asked_for_are_used(machine, monkeypatch):
    monkeypatch.setattr(gpu_decoding, "default_workers", lambda *_: 15)
    engine = embed(write_slide("a.tiff", PIXELS, 64), workers=1).run.engine
    assert (engine.decode, engine.workers) == ("cpu", 1)


def test_a_slide_that_is_spoilt_before_its_trial_fails_alone(machine, monkeypatch):
    write_cohort()
    takes = gpu_decoding.GpuDecoding.takes

    def spoil(self, slide, *rest):
        if slide.facts.id == "2":
            os.truncate(slide.facts.path, 100)
        return takes(self, slide, *rest)

    monkeypatch.setattr(gpu_decoding.GpuDecoding, "takes", spoil)
    statuses = embed("slides", workers=None).statuses
    assert [statuses[id] == "done" for id in "0123"] == [True, True, False, True]


def test_the_cpu_decodes_what_the_gpu_has_no_memory_for_and_says_so(machine, monkeypatch):
    calls, decode = [], JpegKernels.__call__

    def once(*given):
        calls.append(given)
        if calls[1:]:
            raise torch.OutOfMemoryError
        return decode(*given)

    monkeypatch.setattr(JpegKernels, "__call__", once)
    ran = embed(write_slide("a.tiff", PIXELS, 64), workers=None)
    assert read_embeddings("out/a.h5")[0].min() > 0.1
    assert sum("ran out of memory for decoding" in line for line in ran.summary.notices) == 1


def test_doctor_names_the_codec_and_whether_a_gpu_can_decode_it(capsys):
    run_doctor(Path(write_slide("a.tiff", stained(500, 500), compression="jpeg2000")))
    run_doctor(Path(write_slide("b.tiff", stained(500, 500), compression="zlib")))
    first, second = " ".join(capsys.readouterr().out.split()).split("b.tiff")
    assert "decodes JPEG 2000" in first and "is the cost" in first and "On a GPU yes" in first
    assert "is the cost" not in second and "On a GPU no: it is neither" in second


def no_kernels(*_, **__):
    raise KernelError("no NVRTC")


def wrong_colours(source, name, **macros):
    kernel = finder("cpu")(source, name, **macros)
    return (lambda *given: given[-1].fill_(0)) if name == "colour" else kernel


@pytest.mark.parametrize(
    ("fault", "notice"),
    [
        ({"free": 1 << 30}, "too little of the GPU's memory"),
        ({"find_kernel": staticmethod(no_kernels)}, "cannot be built: no NVRTC"),
        ({"find_kernel": staticmethod(wrong_colours)}, "levels from the CPU's on average"),
    ],
)
def test_the_cpu_takes_over_where_the_gpu_cannot_serve(machine, fault, notice):
    for name, value in fault.items():
        setattr(machine, name, value)
    ran = embed(write_slide("a.tiff", PIXELS, 64), workers=None)
    features, _, stated = read_embeddings("out/a.h5")
    assert stated["decode"] == ran.run.engine.decode == "cpu" and features.min() > 0.1
    assert any(isinstance(e, ev.Notice) and notice in e.message for e in ran.events)


def test_it_is_refused_with_no_gpu(slide, tmp_path):
    flags = ["record", "--slide", slide, "--model", "none", "--decode", "gpu", "--out", "s.json"]
    done = run_cli(*flags, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "--decode cpu" in done.stderr
    assert not (tmp_path / "s.json").exists()


@needs_gpu
def test_a_cohort_gets_the_embeddings_of_the_cpu_path():
    write_cohort()
    flags = ["--slide", "slides", "--model", "resnet18", "--weights", "random", "--tile-size", 64]
    flags += ["--batch-size", 8, "--precision", "fp32"]
    record("cpu.json", *flags, "--embeddings", "cpu", "--decode", "cpu", code=1)
    summary = record("gpu.json", *flags, "--embeddings", "out", "--decode", "gpu", code=1).summary
    assert (summary["gpu_decode_error"]["max"], summary["failed_tiles"]) == (0, 1)
    assert summary["loop_fractions"]["gpu_decode"] is not None
    assert_same_embeddings(2e-4)

"""Slides, references and processes for the tests."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import openslide
import psutil
import pytest
import tifffile
import torch
from PIL import Image

import wsiprof

ROOT = Path(__file__).resolve().parents[2]
WSIPROF = [sys.executable, "-m", "wsiprof"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def shared_slide(name):
    path = ROOT.parent / "shared" / "slides" / name
    if not path.exists():
        pytest.skip(f"the public sample {name} is not in ../shared/slides")
    return path


def stained(width, height, seed=0):
    """Pink noise in which every pixel differs from its neighbours, so any misplacement shows."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 70, (height // 16 + 1, width // 16 + 1, 3), np.uint8)
    pixels = coarse.repeat(16, 0).repeat(16, 1)[:height, :width] + np.uint8([160, 50, 130])
    return pixels + random.integers(0, 20, pixels.shape, np.uint8)


def write_slide(path, pixels, block=256, mpp=0.5, downsamples=(1,), compression="jpeg", **options):
    block = (block, block) if isinstance(block, int) else block
    with tifffile.TiffWriter(path) as file:
        for downsample in downsamples:
            height, width = (side // downsample for side in pixels.shape[:2])
            level = np.asarray(
                Image.fromarray(pixels).resize((width, height), Image.Resampling.BOX)
            )
            if mpp:
                options |= {"resolution": [1e4 / mpp / downsample] * 2, "resolutionunit": 3}
            file.write(
                level,
                tile=block[::-1],
                compression=compression,
                subfiletype=int(downsample > 1),
                metadata=None,
                **options,
            )
    return path


def corrupt_block(path, number, page=0):
    with tifffile.TiffFile(path) as file:
        offset = file.pages[page].dataoffsets[number]
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(b"\0" * 64)


def openslide_tiles(path, coords, size, level=0):
    """What an ordinary OpenSlide loop reads, on a white ground."""
    tiles = []
    with openslide.OpenSlide(path) as slide:
        for x, y in np.asarray(coords).tolist():
            region = slide.read_region((x, y), level, (size, size))
            white = Image.new("RGB", region.size, "white")
            white.paste(region, mask=region)
            tiles.append(np.asarray(white))
    return np.stack(tiles)


def read_embeddings(path):
    with h5py.File(path) as file:
        return file["features"][:], file["coords"][:], dict(file.attrs)


def run_cli(*arguments, **options):
    command = [*WSIPROF, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def record(out, *arguments, code=0, **options):
    done = run_cli("record", "--out", out, *arguments, **options)
    assert done.returncode == code, done.stderr
    return wsiprof.load(out)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def events_of(path, kind):
    try:
        return [event for event in wsiprof.load(path).events() if isinstance(event, kind)]
    except wsiprof.InputError:
        return []


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def oldest_python():
    found = [shutil.which("python3.9"), *Path.home().glob(".pyenv/versions/3.9*/bin/python")]
    for python in filter(None, found):
        if not subprocess.run([python, "-c", ""], capture_output=True).returncode:
            return python
    return pytest.skip("Python 3.9 is not installed")

"""Reading alone on two cores, against what those cores do when they only decode the same blocks.

It takes tiled JPEG TIFFs, and the Philips, DICOM and NDPI slides of repeat_as_vendor.py.
"""

import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from multiprocessing import get_context
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import tifffile

import wsiprof
from wsiprof.engine.readers.blocks import decode_buffer
from wsiprof.engine.readers.choose import verified_block_index
from wsiprof.engine.readers.plan import touched_blocks
from wsiprof.engine.slides.jpeg import with_size
from wsiprof.engine.slides.open import block_index, read_header

import harness

CORES = 2
TARGET = 0.70
OPENING_TARGET = 2


def _dicom_streams(path: Path, places: tuple) -> tuple[list[bytes], None]:
    """Of a level that has every frame, in order."""
    level = pydicom.dcmread(path)
    frames = list(
        pydicom.encaps.generate_frames(level.PixelData, number_of_frames=level.NumberOfFrames)
    )
    across = -(-level.TotalPixelMatrixColumns // level.Columns)
    numbers = (row * across + column for column, row in places if column < across)
    return [frames[number] for number in numbers if number < len(frames)], None


def _ndpi_streams(path: Path, places: tuple, block: tuple[int, int]) -> tuple[list[bytes], None]:
    """Each block's intervals are joined beforehand, since one JPEG decodes faster than several."""
    with tifffile.TiffFile(path) as file:
        page, streams = file.pages[0], []
        (down, across), stacked = page.chunked[:2], block[1] // page.tilelength
        for column, row in places:
            rows, scans = range(row * stacked, min(down, (row + 1) * stacked)), b""
            for number, own_row in enumerate(rows if column < across else ()):
                file.filehandle.seek(page.dataoffsets[own_row * across + column])
                scan = file.filehandle.read(page.databytecounts[own_row * across + column])
                scans += scan[:-1] + bytes([0xD0 + number % 8])
            if len(rows) == stacked and scans:
                streams.append(with_size(page.jpegheader, *block) + scans[:-1] + b"\xd9")
        return streams, None


def _tiff_streams(path: Path, places: tuple) -> tuple[list[bytes], bytes | None]:
    with tifffile.TiffFile(path) as file:
        page, streams = file.pages[0], []
        down, across = page.chunked[:2]
        for column, row in places:
            if column < across and row < down:
                file.filehandle.seek(page.dataoffsets[row * across + column])
                streams.append(file.filehandle.read(page.databytecounts[row * across + column]))
        return list(filter(None, streams)), page.jpegtables


@lru_cache(1)
def _streams(path: Path, places: tuple) -> tuple[list[bytes], dict]:
    """With the decoder's arguments. Aperio's streams do not say that they are RGB."""
    header = read_header(str(path))
    block = header.levels[0].block
    readers = {"dicom": _dicom_streams, "ndpi": partial(_ndpi_streams, block=block)}
    streams, tables = readers.get(header.format, _tiff_streams)(path, places)
    options = {"tables": tables, "out": decode_buffer((*block[::-1], 3))}
    if not block_index(header, header.levels[0]).format.ycbcr:
        options |= {"colorspace": "RGB", "outcolorspace": "RGB"}
    return streams, options


def time_opening(slides: list[Path], rounds: int) -> int:
    """From a slide's path to an index of level 0 that has been checked against OpenSlide."""
    results, missed = harness.Results("Slide", "Blocks", "Seconds", "Range"), False
    for slide in slides:
        seconds = []
        for _ in range(rounds):
            began = time.perf_counter()
            header = read_header(str(slide))
            blocks = verified_block_index(header, header.levels[0]).counts.size
            seconds.append(time.perf_counter() - began)
        missed |= np.median(seconds) > OPENING_TARGET
        results.add(
            *(slide, f"{blocks:,}", f"{np.median(seconds):.2f}"),
            f"{min(seconds):.2f} to {max(seconds):.2f}",
            target=f"{OPENING_TARGET} s",
            met=np.median(seconds) <= OPENING_TARGET,
        )
    return int(missed)


def decode_share(path: Path, places: tuple, core: int, share: int) -> float:
    """Seconds for one core's share: bytes already in memory, into one buffer that is never read."""
    os.sched_setaffinity(0, {core})
    streams, options = _streams(path, places)
    began = time.perf_counter()
    for stream in streams[share::CORES]:
        imagecodecs.jpeg8_decode(stream, **options)
    return time.perf_counter() - began


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slides", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--opening", action="store_true", help="time opening the slides instead")
    args = parser.parse_args()
    cores = harness.first_cores(CORES)
    os.sched_setaffinity(0, cores)

    if args.opening:
        return time_opening(args.slides, args.rounds)

    results = harness.Results(
        "Format", "Block", "Reader", "Tiles/s", "Bare decoding", "Ratio", "Range"
    )
    session = None
    with ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
        for slide in args.slides:
            prepared = harness.tile(slide)
            coords, source = prepared.coords, prepared.plan.job(0).source
            places = tuple(map(tuple, touched_blocks(source, coords)[0].tolist()))

            def bare(slide=slide, places=places, coords=coords):
                shares = [
                    pool.submit(decode_share, slide, places, c, n) for n, c in enumerate(cores)
                ]
                return len(coords) / statistics.fmean(share.result() for share in shares)

            def library(slide=slide, coords=coords, size=source.size):
                began = time.perf_counter()
                tiles = sum(len(rows) for rows, _ in wsiprof.read_tiles(slide, coords, size))
                return tiles / (time.perf_counter() - began)

            def engine(slide=slide):
                nonlocal session
                flags = ["--slide", slide, "--model", "none"]
                session = harness.record(f"reading-{slide.stem}", flags, args.keep)
                return harness.counted_rate(session)

            library()
            for name, read in (("`--model none`", engine), ("`read_tiles`, repeated", library)):
                # The machine drifts, so each turn is set against the decoding on both sides of it.
                turns = np.array([bare(), *(r() for _ in range(args.rounds) for r in (read, bare))])
                rates, decoding = turns[1::2], (turns[:-1:2] + turns[2::2]) / 2
                ratios = rates / decoding
                results.add(
                    *(prepared.facts.vendor, "{} x {} px".format(*source.level.block), name),
                    *(f"{np.median(rates):,.0f}", f"{np.median(decoding):,.0f}"),
                    *(f"{np.median(ratios):.0%}", f"{ratios.min():.0%} to {ratios.max():.0%}"),
                    target=f"{TARGET:.0%}",
                    met=np.median(ratios) >= TARGET,
                )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

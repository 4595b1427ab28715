"""Reading alone on two cores, against what those cores do when they only decode the same blocks."""

import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

import wsiprof
from wsiprof.engine.readers.blocks import decode_buffer
from wsiprof.engine.readers.plan import touched_blocks

import harness

CORES = 2
TARGET = 0.70


@cache
def _streams(path: Path, places: tuple) -> tuple[list[bytes], bytes | None, np.ndarray]:
    with tifffile.TiffFile(path) as file:
        page, streams = file.pages[0], []
        down, across = page.chunked[:2]
        for column, row in places:
            if column < across and row < down:
                file.filehandle.seek(page.dataoffsets[row * across + column])
                streams.append(file.filehandle.read(page.databytecounts[row * across + column]))
        return streams, page.jpegtables, decode_buffer(page.chunks)


def decode_share(path: Path, places: tuple, core: int, share: int) -> float:
    """Seconds for one core's share: bytes already in memory, into one buffer that is never read."""
    os.sched_setaffinity(0, {core})
    streams, tables, pixels = _streams(path, places)
    began = time.perf_counter()
    for stream in streams[share::CORES]:
        imagecodecs.jpeg8_decode(stream, tables=tables, out=pixels)
    return time.perf_counter() - began


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slides", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    cores = harness.first_cores(CORES)
    os.sched_setaffinity(0, cores)

    results = harness.Results("Block", "Reader", "Tiles/s", "Bare decoding", "Ratio", "Range")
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
                    *(harness.block_of(session), name),
                    *(f"{np.median(rates):,.0f}", f"{np.median(decoding):,.0f}"),
                    *(f"{np.median(ratios):.0%}", f"{ratios.min():.0%} to {ratios.max():.0%}"),
                    target=f"{TARGET:.0%}",
                    met=np.median(ratios) >= TARGET,
                )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

"""wsiprof beside a per-tile DataLoader and slide2vec's two readers, which must be installed.

The peers feed a lean loop that normalises on the device, so that only their reading is judged.
The first round finds each one's best worker count, and the later ones use it.
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch

import wsiprof
from wsiprof.system.cgroup import usable_cores

import harness
from pipelines import loaders

SIZE = 224
BATCH_SIZE = 256
CHECKED_TILES = 64
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.float16 if DEVICE.type == "cuda" else torch.float32


class Peer(NamedTuple):
    """`tiles` and `target` are for small blocks and for large. `shares` are of the cores."""

    loader: Callable
    tiles: tuple[int, int]
    shares: tuple[float, ...] = (0.5, 1)
    target: tuple[float, float] | None = None


PEERS = {
    "Per-tile DataLoader": Peer(loaders.per_tile, (8192, 128)),
    "slide2vec, OpenSlide": Peer(partial(loaders.slide2vec, backend="openslide"), (16384, 4096)),
    # Each of its workers has four threads.
    "slide2vec, cuCIM": Peer(
        partial(loaders.slide2vec, backend="cucim"), (40960, 16384), (0.25, 0.5, 1), (3.5, 10)
    ),
}


def middle(coords: np.ndarray, count: int) -> np.ndarray:
    """A square of neighbouring tiles, in their order, so that the peers' supertiles stay whole."""
    distance = np.abs(coords - np.median(coords, axis=0)).max(axis=1)
    return coords[np.sort(np.argsort(distance, kind="stable")[:count])]


@torch.inference_mode()
def timed(peer: Peer, slide: Path, coords: np.ndarray, workers: int, model) -> float:
    began = time.perf_counter()
    batch_size = max(1, min(BATCH_SIZE, len(coords) // workers))
    for _, tiles, *_ in peer.loader(slide, coords, SIZE, batch_size, workers):
        model(tiles.to(DEVICE, non_blocking=True).to(DTYPE).mul_(4 / 255).sub_(2))
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return len(coords) / (time.perf_counter() - began)


def pixel_error(peer: Peer, slide: Path, coords: np.ndarray) -> int:
    ((order, tiles),) = wsiprof.read_tiles(slide, coords, SIZE, workers=0)
    ours, theirs = tiles[order.argsort()].int(), torch.full(tiles.shape, -1000)
    for rows, read, *_ in peer.loader(slide, coords, SIZE, 8, min(8, usable_cores())):
        theirs[rows] = read.permute(0, 2, 3, 1).long()
    return int((ours - theirs).abs().max())


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slides", nargs="+", type=Path)
    parser.add_argument("--model", default="vit_small_patch16_224")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--part", type=float, default=1, help="scale the peers' tile counts")
    args = parser.parse_args()
    model = timm.create_model(args.model, num_classes=0).eval().to(DEVICE, DTYPE)
    with torch.inference_mode():
        model(torch.rand(BATCH_SIZE, 3, SIZE, SIZE, device=DEVICE, dtype=DTYPE))

    results = harness.Results(
        "Block", "Reader", "Workers", "Tiles timed", "Tiles/s", "wsiprof is", "Pixel error"
    )
    for slide in args.slides:
        prepared = harness.tile(slide)
        large = prepared.facts.block[0] > 1024
        checked = middle(prepared.coords, CHECKED_TILES)
        # This pass also pays for each peer's imports.
        errors = {name: pixel_error(peer, slide, checked) for name, peer in PEERS.items()}
        parts = {
            name: middle(prepared.coords, max(1, round(peer.tiles[large] * args.part)))
            for name, peer in PEERS.items()
        }
        counts = {
            name: {max(1, round(share * usable_cores())) for share in peer.shares}
            for name, peer in PEERS.items()
        }
        ours, rates = [], defaultdict(list)
        for _ in range(args.rounds):
            with harness.cohort(slide) as folder:
                flags = ["--slide", folder, "--model", args.model, "--weights", "random"]
                session = harness.record(f"peers-{slide.stem}", flags, args.keep)
            ours.append(harness.counted_rate(session))
            for name, peer in PEERS.items():
                for workers in counts[name]:
                    rates[name, workers].append(timed(peer, slide, parts[name], workers, model))
                counts[name] = {max(counts[name], key=lambda n, name=name: rates[name, n])}

        block, rate = harness.block_of(session), statistics.fmean(ours)
        engine = session.run["engine"]["workers"], f"{session.summary['tiles']:,}"
        results.add(block, "wsiprof", *engine, f"{rate:,.0f}", "", "")
        for name, peer in PEERS.items():
            (workers,) = counts[name]
            theirs, wanted = statistics.fmean(rates[name, workers]), peer.target
            results.add(
                *(block, name, workers, f"{len(parts[name]):,}", f"{theirs:,.0f}"),
                *(f"{rate / theirs:,.1f}x", errors[name]),
                target="same pixels" + (f", {wanted[large]}x" if wanted else ""),
                met=not errors[name] and (not wanted or rate / theirs >= wanted[large]),
            )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

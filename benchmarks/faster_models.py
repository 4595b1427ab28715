"""What `--compile` and `--precision fp8` gain the model alone, and their error against fp32.

Random weights serve for timing. Only real ones say anything of the error, so give those as
`NAME=WEIGHTS`, with a slide.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch

import wsiprof
from wsiprof.engine.checks.precision import cosines
from wsiprof.engine.encoders.load import load_encoder
from wsiprof.engine.execution import devices
from wsiprof.engine.execution.cuda import CudaRunner
from wsiprof.engine.execution.network import Network
from wsiprof.events import RunClock
from wsiprof.settings import Settings

import harness

#: For --compile, and for FP8.
TARGETS = {"uni": (1.2, 1.5), "h-optimus-0": (1.2, 1.7), "virchow2": (1.15, 1.6)}
MOST_SECONDS, MOST_ERROR = 6, 1.5
BATCH_SIZE, TILES = 256, 32
DEVICE = torch.device("cuda", 0)


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("models", nargs="*", default=list(TARGETS))
    args = parser.parse_args()
    devices.configure(DEVICE)
    coords = harness.tile(args.slide).coords[::2][:TILES]
    ((_, tiles),) = wsiprof.read_tiles(args.slide, coords, 224, workers=0)

    headings = "Model", "Way", "Tiles/s", "Gain", "TFLOP/s", "Seconds", "Error", "Median cosine"
    results = harness.Results(*headings)
    for name, _, weights in (word.partition("=") for word in args.models):
        encoder = load_encoder(Settings(model=name, weights=weights or "random"))
        network = Network(encoder, DEVICE, "fp32")
        exact, eager = network.embed(tiles.numpy()), None
        ways = zip(("eager", "--compile", "fp8"), (None, *TARGETS.get(name, (1, 1))), strict=True)
        for way, target in ways:
            network.cast("fp32")
            began, network.fuses = time.perf_counter(), way == "--compile"
            network.cast("fp8" if way == "fp8" else "fp16")
            features, seconds = network.embed(tiles.numpy()), time.perf_counter() - began
            ceiling = CudaRunner([network], False, RunClock(), False).warm_up(BATCH_SIZE, 224, [])
            rate, error = (
                ceiling.tiles_per_second,
                np.linalg.norm(features - exact) / np.linalg.norm(exact),
            )
            eager = eager or (rate, error)
            is_near = way == "fp8" or (error <= MOST_ERROR * eager[1] and seconds < MOST_SECONDS)
            results.add(
                *(name, way, f"{rate:,.0f}", f"{rate / eager[0]:.2f}x"),
                f"{rate * ceiling.flops_per_tile / 1e12:.0f} of {ceiling.card_tflops:.0f}",
                *(f"{seconds:.1f}", f"{error:.2%}", f"{np.median(cosines(features, exact)):.6f}"),
                target=f"{target}x" if target else "",
                met=not target or (rate >= target * eager[0] and is_near),
            )
    print(f"\nOn {torch.cuda.get_device_name(DEVICE)}, torch {torch.__version__}")
    return results.exit_code


if __name__ == "__main__":
    sys.exit(main())

"""How near the engine runs to the model alone, on each slide given. Needs a GPU."""

import sys
from pathlib import Path

from wsiprof.units import percent

import harness

TARGET = 0.90


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slides", nargs="+", type=Path)
    parser.add_argument("--model", default="vit_small_patch8_224")
    args = parser.parse_args()

    results = harness.Results("Block", "Tiles", "Tiles/s", "Model alone", "Ratio", "GPU busy")
    for slide in args.slides:
        flags = ["--slide", slide, "--model", args.model, "--weights", "random"]
        flags += ["--device", "cuda", "--precision", "fp16", "--batch-size", 256]
        session = harness.record(f"throughput-{args.model}-{slide.stem}", flags, args.keep)
        summary = session.summary
        rate, ceiling = summary["tiles_per_second"], summary["ceiling_tiles_per_second"]
        results.add(
            f"{session.run['slides'][0]['block'][0]} px",
            *(f"{value:,.0f}" for value in (summary["tiles"], rate, ceiling)),
            f"{rate / ceiling:.1%}",
            percent(summary["gpu_busy_fraction"]),
            target=f"{TARGET:.0%}",
            met=rate / ceiling >= TARGET,
        )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

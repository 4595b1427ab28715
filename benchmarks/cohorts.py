"""A cohort in full, against its projection from --sample and against two lanes on one device."""

import itertools
import sys
import tempfile
from pathlib import Path

import harness

PROJECTION_TARGET = 0.15


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slides", nargs="+", type=Path, help="taken in turn")
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--sample", type=int, default=4)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--device", default="cuda:0")
    args = parser.parse_args()

    results = harness.Results("Model", "Whole, s", "Sample, s", "Projected", "Two lanes")
    with tempfile.TemporaryDirectory() as folder:
        for number, slide in zip(range(args.count), itertools.cycle(args.slides)):
            Path(folder, f"{number:05}{slide.suffix}").symlink_to(slide.absolute())
        for model in args.model:
            flags = ["--slide", folder, "--model", model, "--weights", "random", "--device"]
            whole, sample, lanes = (
                harness.record(f"{model}-{name}", [*flags, *more], args.keep)
                for name, more in {
                    "whole": [args.device],
                    "sample": [args.device, "--sample", args.sample],
                    "lanes": [f"{args.device},{args.device}"],
                }.items()
            )
            seconds = whole.summary["phases"]["steady"]
            error = sample.summary["cohort"]["projection"]["seconds"] / seconds - 1
            gain = lanes.summary["tiles_per_second"] / whole.summary["tiles_per_second"]
            results.add(
                *(model, f"{seconds:.1f}", f"{sample.summary['phases']['steady']:.1f}"),
                *(f"{error:+.1%}", f"{gain:.2f}x"),
                target=f"projected within {PROJECTION_TARGET:.0%}",
                met=abs(error) <= PROJECTION_TARGET,
            )
    return results.finish(whole)


if __name__ == "__main__":
    sys.exit(main())

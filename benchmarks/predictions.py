"""A verdict's predicted rate, against what its flags then measure."""

import statistics
import sys
from pathlib import Path

import harness

TOLERANCE = 0.2


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("small_blocks", type=Path, help="a slide with 256 px blocks")
    parser.add_argument("large_blocks", type=Path, help="a slide with 4096 px blocks")
    parser.add_argument("--model", action="append", help="default: none")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--case", action="append", help="run only this")
    parser.add_argument("--repeat", type=int, default=3, help="pairs of runs; the median counts")
    args = parser.parse_args()

    timed = ["--loop", "--duration", args.seconds]
    small, large = ["--slide", args.small_blocks], ["--slide", args.large_blocks]
    cases = {
        "one-worker": [*small, "--workers", 1, *timed],
        "openslide": [*small, "--reader", "openslide", *timed],
        "amplified": [*large, "--reader", "openslide", *timed],
        "amplified-once": [*large, "--reader", "openslide", "--duration", args.seconds],
        "amplified-sample": [*large, "--reader", "openslide", "--max-tiles", 96],
    }
    results = harness.Results(
        "Model", "Case", "Verdict", "Flags", "Before", "Predicted", "After", "Errors"
    )
    for model in args.model or ["none"]:
        for case in args.case or cases:
            flags = [*cases[case], "--model", model, "--weights", "random"]
            pairs = []
            for _ in range(args.repeat):
                session = harness.record(f"{model}-{case}-before", flags, args.keep)
                verdict = session.summary["verdict"]
                after = harness.record(f"{model}-{case}-after", flags + verdict["flags"], args.keep)
                rates = [run.summary["tiles_per_second"] for run in (session, after)]
                pairs.append((*rates, verdict["predicted_tiles_per_second"] or 0))
            errors = [predicted / measured - 1 for _, measured, predicted in pairs]
            before, measured, predicted = pairs[errors.index(statistics.median_low(errors))]
            results.add(
                *(model, case, verdict["cause"], " ".join(verdict["flags"])),
                *(f"{rate:,.0f}" for rate in (before, predicted, measured)),
                " ".join(f"{error:+.0%}" for error in sorted(errors)),
                target=f"within {TOLERANCE:.0%}",
                met=abs(predicted / measured - 1) <= TOLERANCE,
            )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

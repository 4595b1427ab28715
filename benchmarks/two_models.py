"""Two encoders in one pass, beside their ceiling together, and beside a run of each alone."""

import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

import harness

TARGET = 0.95


def features(folder: Path) -> np.ndarray:
    with h5py.File(folder / "0.h5") as file:
        return file["features"][:]


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--models", nargs=2, default=["uni", "h0-mini"])
    args = parser.parse_args()

    first, second = args.models
    results = harness.Results("Run", "Tiles/s", "Models alone", "Ratio", "Largest difference")
    with harness.cohort(args.slide, 2) as slides, tempfile.TemporaryDirectory() as out:

        def run(name: str, *models: str):
            flags = ["--slide", slides, "--mag", 20, "--patch-size", 256, "--weights", "random"]
            flags += ["--model", *models, "--embeddings", Path(out, name)]
            session = harness.record(name, flags, args.keep)
            rates = [
                session.summary[key] for key in ("tiles_per_second", "ceiling_tiles_per_second")
            ]
            ratio = rates[0] / rates[1]
            return session, ratio, [name, *(f"{rate:,.0f}" for rate in rates), f"{ratio:.1%}"]

        session, ratio, cells = run("both", first, "--also-model", second)
        results.add(*cells, "", target=f"{TARGET:.0%}", met=ratio >= TARGET)
        for model in args.models:
            cells = run(model, model)[2]
            gap = np.abs(features(Path(out, model)) - features(Path(out, "both", model))).max()
            results.add(*cells, f"{gap:g}", target="equal", met=not gap)
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

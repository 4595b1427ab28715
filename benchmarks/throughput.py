"""How near the engine runs to the model alone, on four slides in a row. Needs a GPU."""

import sys
from pathlib import Path
from typing import NamedTuple

from wsiprof.events import Batch
from wsiprof.units import MS, percent

import harness

MAX_GAP_MS = 100
VIT_S8, VIT_S16, VIT_L16 = (
    f"vit_{name}_224" for name in ("small_patch8", "small_patch16", "large_patch16")
)


class Case(NamedTuple):
    model: str
    target: float | None
    flags: tuple = ()
    cores: int | None = None


CASES = {
    "vit-s8": Case(VIT_S8, 0.97),
    "vit-l16": Case(VIT_L16, 0.97),
    "vit-s16": Case(VIT_S16, 0.90),
    "four-cores": Case(VIT_S8, 0.90, cores=4),
    "40x": Case(VIT_S8, 0.90, ("--slide-mpp", 0.25)),
    "vit-s16-four-cores": Case(VIT_S16, None, cores=4),
    "cpu-decode": Case(VIT_S16, None, ("--decode", "cpu"), cores=4),
    "compile": Case(VIT_S16, None, ("--compile",)),
}


def longest_gap_ms(session) -> float:
    """The GPU's idle time from a slide's last batch to the next one's first."""
    firsts = [e for e in session.events() if isinstance(e, Batch) and e.slide and not e.index]
    return max(batch.compute_start - batch.start for batch in firsts) / MS


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slides", nargs="+", type=Path)
    parser.add_argument("--case", choices=CASES, action="append")
    args = parser.parse_args()

    results = harness.Results(
        *("Case", "Block", "Decodes on", "Tiles/s", "Model alone", "Ratio"),
        *("Opening, s", "Waiting", "Preprocessing", "Between slides, ms"),
    )
    for name in args.case or CASES:
        case = CASES[name]
        for slide in args.slides:
            with harness.cohort(slide) as folder:
                flags = ["--slide", folder, *harness.gpu_flags(case.model), *case.flags]
                session = harness.record(f"{name}-{slide.stem}", flags, args.keep, cores=case.cores)
            summary, rate = session.summary, harness.counted_rate(session)
            ceiling, gap = summary["ceiling_tiles_per_second"], longest_gap_ms(session)
            shares = summary["loop_fractions"]
            results.add(
                *(name, harness.block_of(session), session.run["engine"]["decode"]),
                *(f"{rate:,.0f}", f"{ceiling:,.0f}", f"{rate / ceiling:.1%}"),
                f"{session.run['slides'][0]['tiling_ns'] / 1e9:.2f}",
                percent(shares["loader_wait"] + shares["ready_wait"], 1),
                percent(shares["preprocess"], 1),
                f"{gap:.1f}",
                target=f"{case.target:.0%}, {MAX_GAP_MS} ms" if case.target else "",
                met=not case.target or (rate / ceiling >= case.target and gap < MAX_GAP_MS),
            )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

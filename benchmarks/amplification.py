"""Read amplification of both readers on a slide with 4096 px blocks. Needs no GPU."""

import sys
from pathlib import Path

import harness


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument(
        "--openslide-tiles", type=int, help="time OpenSlide on this many tiles only"
    )
    args = parser.parse_args()

    results = harness.Results("Reader", "Tiles", "Tiles/s", "Amplification", "Verdict")
    for reader in ("openslide", "blocks"):
        flags = ["--slide", args.slide, "--model", "none", "--reader", reader]
        if reader == "openslide" and args.openslide_tiles:
            flags += ["--max-tiles", args.openslide_tiles]
        session = harness.record(f"amplification-{reader}", flags, args.keep)
        summary = session.summary
        amplification = summary["read_amplification"]
        results.add(
            reader,
            f"{summary['tiles']:,}",
            f"{summary['tiles_per_second']:,.0f}",
            f"{amplification:.2f}",
            summary["verdict"]["cause"],
            target="above 300" if reader == "openslide" else "under 1.5",
            met=amplification > 300 if reader == "openslide" else amplification < 1.5,
        )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

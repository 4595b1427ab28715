"""One ordinary DataLoader script under `wsiprof run`, with five faults planted in turn.

Where the verdict gives settings to try, each is then applied and measured.
"""

import sys
import tempfile
from pathlib import Path

import faults
import harness

SCRIPT = [sys.executable, harness.PIPELINES / "ordinary.py"]


def as_arguments(setting: str) -> list[str]:
    name, _, value = setting.partition("=")
    switches = {"slide.": "--large-cache", "wsiprof.": "--read-tiles", "pin_": "--pin-memory"}
    switch = next((flag for start, flag in switches.items() if name.startswith(start)), None)
    return (
        [switch]
        if switch
        else [{"num_workers": "--workers", "batch_size": "--batch-size"}[name], value]
    )


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("small_blocks", type=Path, help="a slide with 256 px blocks")
    parser.add_argument("large_blocks", type=Path, help="a slide with 4096 px blocks")
    args = parser.parse_args()

    small, large = args.small_blocks.resolve(), args.large_blocks
    results = harness.Results("Planted", "Verdict", "Tiles/s", "Advice: predicted, measured")
    with tempfile.TemporaryDirectory() as folder:
        slow = faults.distant_storage(small, 6000, Path(folder))
        for cause, arguments, env in (
            ("storage", [small, "--model", "tiny", "--tiles", 1024], slow),
            ("decode", [small, "--model", "tiny", "--tiles", 4096], None),
            ("transform", [small, "--model", "tiny", "--tiles", 512, "--filters", 1], None),
            ("read-amplification", [large, "--model", "tiny", "--tiles", 256], None),
            ("model", [small, "--model", "resnet50", "--tiles", 96], None),
        ):
            command = ["--", *SCRIPT, *arguments]
            session = harness.record(cause, command, args.keep, env, verb="run")
            verdict, tried = session.summary["verdict"], []
            for advice in (verdict, *verdict["alternatives"]):
                for setting in advice["flags"] if advice["predicted_tiles_per_second"] else ():
                    changed = [*command, *as_arguments(setting)]
                    after = harness.record(f"{cause}-after", changed, args.keep, env, verb="run")
                    rates = advice["predicted_tiles_per_second"], after.summary["tiles_per_second"]
                    tried.append("`{}`: {:,.0f}, {:,.0f}".format(setting, *rates))
            rate = f"{session.summary['tiles_per_second']:,.0f}"
            met = verdict["cause"] == cause
            results.add(cause, verdict["cause"], rate, "; ".join(tried), target="named", met=met)
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

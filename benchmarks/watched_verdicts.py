"""One ordinary DataLoader script under `wsiprof run`, with five faults planted in turn.

Each step of the verdict that is a command is then pasted, and measured.
"""

import shlex
import sys
import tempfile
from pathlib import Path

import torch

import faults
import harness

SCRIPT = [sys.executable, harness.PIPELINES / "ordinary.py"]


def planted(small: Path, large: Path, folder: Path, longer: int = 1) -> list[tuple]:
    """Each cause, with the command and the environment that bring it about."""
    slow = faults.distant_storage(small.resolve(), 6000, folder)
    # One worker cannot keep a GPU busy.
    heavy = ("vit_base_patch8_224", 9216, ["--workers", 10, "--batch-size", 64, "--pin-memory"])
    return [
        (cause, [*SCRIPT, slide.resolve(), "--model", model, "--tiles", tiles * longer, *more], env)
        for cause, slide, model, tiles, more, env in (
            ("storage", small, "tiny", 1024, [], slow),
            ("decode", small, "tiny", 4096, [], None),
            ("transform", small, "tiny", 512, ["--filters", 1], None),
            ("read-amplification", large, "tiny", 256, [], None),
            ("model", small, *(heavy if torch.cuda.is_available() else ("resnet50", 96, [])), None),
        )
    ]


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("small_blocks", type=Path, help="a slide with 256 px blocks")
    parser.add_argument("large_blocks", type=Path, help="a slide with 4096 px blocks")
    args = parser.parse_args()

    results = harness.Results("Planted", "Verdict", "Tiles/s", "Steps: predicted, measured")
    with tempfile.TemporaryDirectory() as folder:
        for cause, command, env in planted(args.small_blocks, args.large_blocks, Path(folder)):
            session = harness.record(cause, ["--", *command], args.keep, env, verb="run")
            verdict, tried = session.summary["verdict"], []
            for step in verdict["steps"]:
                if step["command"] is None:  # The later ones assume an edit.
                    break
                _, verb, *flags = shlex.split(step["command"])
                after = harness.record(f"{cause}-after", flags, args.keep, env, verb=verb)
                rates = step["predicted_tiles_per_second"], after.summary["tiles_per_second"]
                tried.append("`{}`: {:,.0f}, {:,.0f}".format(*step["flags"], *rates))
            rate = f"{session.summary['tiles_per_second']:,.0f}"
            met = verdict["cause"] == cause
            results.add(cause, verdict["cause"], rate, "; ".join(tried), target="named", met=met)
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

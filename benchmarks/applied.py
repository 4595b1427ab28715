"""What `--apply safe` gains an ordinary DataLoader script, and whether its features stay the same.

The script times its own loop, and runs once plainly and once under `wsiprof run --apply safe`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import wsiprof

import harness

LARGE_BLOCK, LARGE_BLOCK_GAIN = 4096, 10


def rate_of(command: list, features: Path) -> float:
    done = subprocess.run([*command, "--save", features], capture_output=True, check=True)
    tiles, seconds = map(float, done.stdout.split())
    return tiles / seconds


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--slide", action="append", required=True, help="it can be repeated")
    parser.add_argument("arguments", nargs="*", help="after --: the pipeline's flags")
    args = parser.parse_args()

    results = harness.Results("Slide", "Plain", "Safe", "Gain", "Applied", "Features")
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "before.npy"), Path(folder, "after.npy")
        for slide in map(Path, args.slide):
            out = (args.keep or Path(folder)) / f"{slide.stem}.json"
            script = [sys.executable, harness.PIPELINES / "ordinary.py", slide, *args.arguments]
            run = [sys.executable, "-m", "wsiprof", "run", "--force", "--out", out]
            plain = rate_of(script, before)
            safe = rate_of([*run, "--apply", "safe", "--", *script], after)
            session, same = wsiprof.load(out), before.read_bytes() == after.read_bytes()
            least = LARGE_BLOCK_GAIN if session.run["slides"][0]["block"][0] >= LARGE_BLOCK else 1
            applied = ", ".join(f"{e['setting']}={e['value']}" for e in session.summary["applied"])
            cells = f"{plain:,.1f}", f"{safe:,.1f}", f"{safe / plain:.1f}x", applied
            results.add(
                slide.name,
                *cells,
                "identical" if same else "different",
                target=f"identical, {least}x",
                met=same and safe >= least * plain,
            )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

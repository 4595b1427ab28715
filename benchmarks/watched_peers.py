"""slide2vec and LazySlide, as released, with and without `wsiprof run`."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import harness
from gpu_busy import TOLERANCE, compare

PEERS = ("slide2vec", "lazyslide")


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--python", default=sys.executable, help="one that has the peers")
    parser.add_argument("--peer", choices=PEERS, action="append")
    parser.add_argument("--trace", action="store_true", help="check slide2vec's GPU busy fraction")
    parser.add_argument("arguments", nargs="+", help="after --: the slide and the pipeline's flags")
    args = parser.parse_args()

    results = harness.Results("Peer", "Measure", "The peer's own", "wsiprof")
    with tempfile.TemporaryDirectory() as folder:
        plain, watched, trace = (Path(folder) / f"{name}.npy" for name in ("a", "b", "trace"))
        for peer in args.peer or PEERS:
            command = [args.python, harness.PIPELINES / f"with_{peer}.py", *args.arguments]
            subprocess.run([*command, "--save", plain], check=True, stdout=subprocess.DEVNULL)
            command += ["--save", watched, *(["--trace", trace] if args.trace else [])]
            session = harness.record(peer, ["--", *command], args.keep, verb="run")
            summary, expected = session.summary, np.load(plain)
            tiles = len(expected), summary["tiles"]
            results.add(peer, "Tiles", *tiles, target="equal", met=tiles[0] == tiles[1])
            error = np.abs(expected - np.load(watched)).max()
            results.add(
                peer, "Largest change in an embedding", "", error, target="0", met=not error
            )
            if args.trace:
                shares = compare(session, trace)[0], summary["gpu_busy_fraction"]
                results.add(
                    *(peer, "GPU busy, by a kernel trace", *(f"{share:.3f}" for share in shares)),
                    target=f"within {TOLERANCE}",
                    met=abs(shares[0] - shares[1]) <= TOLERANCE,
                )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

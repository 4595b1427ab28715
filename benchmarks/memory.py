"""Peak host memory while reading at the defaults, and again with ten times the slide's area."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile

from wsiprof.units import GIB, MIB

import harness

LIMIT_BYTES = 2 * GIB
AREA = 10
# "Flat" is taken to mean this.
MAX_GROWTH = 0.10


def enlarge(slide: Path, out: Path) -> None:
    """Repeat the slide's stored blocks, under its smallest level repeated to match."""
    with tifffile.TiffFile(slide) as file, tifffile.TiffWriter(out, bigtiff=True) as writer:
        base, smallest = file.pages[0], file.pages[-1]
        count = base.chunked[1]
        repeated = np.arange(int(np.ceil(count * AREA**0.5))) % count
        side, downsample = len(repeated) * base.tilewidth, base.imagewidth // smallest.imagewidth

        def blocks():
            for number in (repeated[:, None] * count + repeated).flat:
                file.filehandle.seek(base.dataoffsets[number])
                yield file.filehandle.read(base.databytecounts[number])

        layout = {"tile": base.tile, "compression": "jpeg", "metadata": None}
        writer.write(
            blocks(),
            shape=(side, side, 3),
            dtype="uint8",
            photometric="ycbcr",
            subsampling=(2, 2),
            resolution=base.resolution,
            resolutionunit=base.resolutionunit,
            **layout,
        )
        wrapped = np.arange(side // downsample) % smallest.imagewidth
        writer.write(smallest.asarray()[wrapped][:, wrapped], subfiletype=1, **layout)


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slides", nargs="+", type=Path, help="square ones, from make_slide.py")
    args = parser.parse_args()

    results = harness.Results("Block", "Workers", "Tiles a slide", "Peak, MiB", "Growth")
    for slide in args.slides:
        with tempfile.TemporaryDirectory() as scratch:
            enlarge(slide, large := Path(scratch, "large.tiff"))
            peaks = []
            for path in (slide, large):
                # Two in a row, so that one is being tiled while the other is read.
                with harness.cohort(path, copies=2) as folder:
                    flags = ["--slide", folder, "--model", "none"]
                    session = harness.record(f"memory-{slide.stem}-{len(peaks)}", flags, args.keep)
                peaks.append(session.summary["peak_rss_bytes"])
                growth = peaks[-1] / peaks[0] - 1
                results.add(
                    *(harness.block_of(session), session.run["engine"]["workers"]),
                    *(f"{session.run['slides'][0]['tiles']:,}", f"{peaks[-1] / MIB:,.0f}"),
                    f"{growth:+.1%}" if path == large else "",
                    target="under 2 GiB" + (f" and {MAX_GROWTH:+.0%}" if path == large else ""),
                    met=peaks[-1] < LIMIT_BYTES and growth < MAX_GROWTH,
                )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())

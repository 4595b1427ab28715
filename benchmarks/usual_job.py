"""The usual job beside unedited TRIDENT and CLAM: UNI on 256 px tiles at 20x, from a 40x slide.

Every tool gets the same seeded weights, the same grid of tiles and the same cores, and saves its
features. The slides come from repeat_slide.py. The other tools are timed by `wsiprof run`.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import torch

import wsiprof
from wsiprof import events as ev
from wsiprof.engine.encoders.preset_models import with_random_weights
from wsiprof.engine.slides.open import block_index, read_header
from wsiprof.presets import PRESETS

import harness

READ_SIZE = 512
OURS = {"wsiprof": [], "--compile": ["--compile"], "--decode cpu": ["--decode", "cpu"]}
TOOLS = ("TRIDENT", "CLAM", *OURS)
#: By codec and cores: the least share of the model's own rate, at the defaults.
OF_MODEL = {("jpeg", 16): 0.97, ("jpeg", 4): 0.85, ("jpeg2000", 16): 0.65, ("jpeg2000", 4): 0.55}
#: With --compile, on JPEG.
TIMES_TRIDENT = {16: 5, 4: 10}
START_UP_SECONDS = 3
BARE = """
import sys, time, timm, torch
model = timm.create_model(
    "vit_large_patch16_224", init_values=1e-5, num_classes=0, checkpoint_path=sys.argv[1]
)
with torch.inference_mode():
    model.eval().cuda().half()(torch.rand(256, 3, 224, 224, device="cuda").half()).cpu()
print(time.monotonic())
"""


class Timed(NamedTuple):
    session: wsiprof.Session
    began: float
    seconds: float


def write_job(folder: Path, slide: Path, tiles: int | None) -> None:
    """The slide, and a grid over it as each tool keeps its coordinates."""
    level = read_header(str(slide)).levels[0]
    rows, columns = np.mgrid[: level.height // READ_SIZE, : level.width // READ_SIZE] * READ_SIZE
    coords = np.column_stack([columns.ravel(), rows.ravel()])[:tiles]
    (folder / "slides").mkdir()
    (folder / "slides" / "usual.svs").symlink_to(slide.absolute())
    (folder / "list.csv").write_text("slide_id\nusual.svs\n")
    trident = {"patch_size": 256, "patch_size_level0": READ_SIZE, "overlap": 0, "name": "usual"}
    trident |= {"level0_magnification": 40, "target_magnification": 20}
    trident |= {"level0_width": level.width, "level0_height": level.height}
    for name, stated in {
        "trident/20x_256px_0px_overlap/patches/usual_patches.h5": trident,
        "clam/patches/usual.h5": {"patch_size": READ_SIZE, "patch_level": 0, "name": "usual"},
    }.items():
        (folder / name).parent.mkdir(parents=True)
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("coords", data=coords).attrs.update(stated)


def run(tool: str, slide: Path, cores: int, tiles: int | None, weights: Path, args) -> Timed:
    job = Path(tempfile.mkdtemp(prefix="wsiprof-benchmark-"))
    write_job(job, slide, tiles)
    if tool == "TRIDENT":
        flags = ["--", args.python, args.trident / "run_batch_of_slides.py", "--task", "feat"]
        flags += ["--patch_encoder", "uni_v1", "--patch_encoder_ckpt_path", weights]
        flags += ["--mag", 20, "--patch_size", 256, "--wsi_dir", job / "slides"]
        flags += ["--job_dir", job / "trident", "--gpus", 0 if torch.cuda.is_available() else -1]
    elif tool == "CLAM":
        flags = ["--", args.python, args.clam / "extract_features_fp.py", "--model_name", "uni_v1"]
        flags += ["--data_h5_dir", job / "clam", "--data_slide_dir", job / "slides"]
        flags += ["--csv_path", job / "list.csv", "--feat_dir", job / "out"]
    else:
        flags = ["--slide", job / "slides", "--model", "uni", "--weights", weights, *OURS[tool]]
        flags += ["--coords", job / "trident/20x_256px_0px_overlap/patches"]
        flags += ["--embeddings", job / "out"]
    name, began = f"{slide.stem}-{cores}-{tool.split()[-1].strip('-')}", time.monotonic()
    verb, env = "record" if tool in OURS else "run", {"UNI_CKPT_PATH": str(weights)}
    session = harness.record(name, flags, args.keep, env, verb=verb, cores=cores)
    seconds = time.monotonic() - began
    shutil.rmtree(job)
    return Timed(session, began, seconds)


def to_first_batch(timed: Timed) -> float:
    first = next(event for event in timed.session.events() if isinstance(event, ev.Batch))
    return (timed.session.run["monotonic_origin_ns"] + first.t) / 1e9 - timed.began


def time_bare_script(weights: Path, cores: int) -> float:
    pinned = ["taskset", "-c", ",".join(map(str, harness.first_cores(cores)))]
    began = time.monotonic()
    return float(subprocess.check_output([*pinned, sys.executable, "-c", BARE, weights])) - began


def time_start_up(slide: Path, cores: int, weights: Path, args) -> np.ndarray:
    """wsiprof's median and the bare script's. They take turns, so both find the caches alike."""
    turns = [
        (
            to_first_batch(run("wsiprof", slide, cores, None, weights, args)),
            time_bare_script(weights, cores),
        )
        for _ in range(args.start_up)
    ]
    return np.median(turns, axis=0)


def measure(results: harness.Results, slide: Path, cores: int, weights: Path, args) -> Timed:
    header = read_header(str(slide))
    codec, trident = block_index(header, header.levels[0]).format.codec, None
    for tool in (each for each in TOOLS if each in args.tools):
        if tool in ("TRIDENT", "CLAM") and not getattr(args, tool.lower()):
            continue
        is_short = args.tiles_a_core and tool not in ("wsiprof", "--compile")
        timed = run(
            tool, slide, cores, cores * args.tiles_a_core if is_short else None, weights, args
        )
        summary = timed.session.summary
        rate, target, met = summary["tiles_per_second"], "", True
        trident = rate if tool == "TRIDENT" else trident
        of_model = rate / summary["ceiling_tiles_per_second"] if tool in OURS else None
        if tool == "wsiprof" and (least := OF_MODEL.get((codec, cores))):
            target, met = f"{least:.0%} of the model", of_model >= least
        if tool == "--compile" and trident and codec == "jpeg" and cores in TIMES_TRIDENT:
            target, met = f"{TIMES_TRIDENT[cores]}x", rate / trident >= TIMES_TRIDENT[cores]
        where = timed.session.run["engine"]["decode"]
        results.add(
            *(codec, cores, tool, where, f"{summary['tiles']:,}", f"{rate:,.0f}"),
            *(f"{of_model:.1%}" if of_model else "", f"{rate / trident:.1f}x" if trident else ""),
            f"{timed.seconds:.1f} s",
            target=target,
            met=met,
        )
    if args.start_up:
        ours, bare = time_start_up(slide, cores, weights, args)
        text = f"first batch at {ours:.1f} s, and a bare script's at {bare:.1f} s"
        target, met = f"at most {START_UP_SECONDS} s later", ours - bare <= START_UP_SECONDS
        results.add(codec, cores, text, *[""] * 6, target=target, met=met)
    return timed


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slides", nargs="+", type=Path)
    parser.add_argument("--cores", nargs="+", type=int, default=[16, 4])
    parser.add_argument("--trident", type=Path, help="a checkout of TRIDENT")
    parser.add_argument("--clam", type=Path, help="a checkout of CLAM")
    parser.add_argument("--python", default=sys.executable, help="the one that runs those two")
    parser.add_argument("--tools", type=lambda text: text.split(","), default=TOOLS)
    parser.add_argument("--tiles-a-core", type=int, help="cut the runs that the cores hold back")
    parser.add_argument("--start-up", type=int, metavar="TURNS", help="also time the first batch")
    args = parser.parse_args()
    headings = "Codec", "Cores", "Tool", "Decodes on", "Tiles", "Tiles/s", "Of the model"
    results = harness.Results(*headings, "Times TRIDENT", "Whole command")
    with tempfile.NamedTemporaryFile(suffix=".bin") as weights:
        torch.manual_seed(0)
        torch.save(with_random_weights(PRESETS["uni"]).state_dict(), weights.name)
        for slide in args.slides:
            for cores in args.cores:
                timed = measure(results, slide, cores, Path(weights.name), args)
    return results.finish(timed.session)


if __name__ == "__main__":
    sys.exit(main())

"""Fuzz the readers of coordinates, masks, slide lists, and Philips, DICOM and NDPI slides.

    python fuzz/inputs.py --seconds 60 --seed 0

Each case damages a good file's bytes, or writes a well-formed file with odd values. It fails if
anything but a one-line `InputError` comes out, if a warning does, or if a result breaks a promise.
A failing case is repeated with `--seed S --case N`, and its files are kept.
"""

import argparse
import faulthandler
import json
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

import h5py
import imagecodecs
import numpy as np
import pydicom
import tifffile
from PIL import Image

from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.engine.planning.samples import Access
from wsiprof.engine.readers.job import Source
from wsiprof.engine.slides.blocks import UnsupportedLayoutError
from wsiprof.engine.slides.dicom.index import index_of
from wsiprof.engine.slides.dicom.instance import parse_instance
from wsiprof.engine.slides.header import Level, check_level
from wsiprof.engine.slides.open import block_index, read_header
from wsiprof.errors import InputError
from wsiprof.inputs.slide_list import gather_slides
from wsiprof.settings import Settings

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))
from vendor_formats import NdpiLevel, write_dicom_level, write_ndpi, write_philips

WIDTH, HEIGHT = 512, 384
CASE_SECONDS = 20
MEMORY_BYTES = 3 << 30
POINTS = np.array([[64, 0], [0, 128], [64, 0], [500, 380]])
NUMBERS = [0, 1, -1, 2, 64, 0.5, 1e-9, 16384, 2**31, 2**62, 1e308, float("nan"), float("inf"), True]
TEXTS = ["", "a", "None", "64", "../a", "é\n", "/", "x" * 5000]
VALUES: list[Any] = [*NUMBERS, *TEXTS, [], [1], [0, 0], [WIDTH, HEIGHT], [[1, 2]], [1.5, 2, 3]]
TOKENS = [
    *(bytes([byte]) for byte in b"\0\n\r\t\"',;|#/\\~.- \xff\x81"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"1e999", b"9" * 30, b"..", b"[" * 5000, b"a" * 5000),
    *(b"\xff\xff\xff\x7f", b"x", b"wsi", b"\\ud800", "²٣".encode(), b"null", b"~nobody/"),
]
CLAM = {"patch_size": 64, "patch_level": 0, "level_dim": [WIDTH, HEIGHT], "name": "a"}
OLDER_CLAM = {"patch_level": 0, "wsi_name": "a", "downsample": [1.0, 1.0]}
OLDER_CLAM |= {"level_dim": [WIDTH, HEIGHT], "downsampled_level_dim": [WIDTH, HEIGHT]}
DICOM = {"SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage, "SOPInstanceUID": "2.25.2"}
DICOM |= {"SeriesInstanceUID": "2.25.1", "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME"]}
DICOM |= {"TotalPixelMatrixColumns": WIDTH}
TRIDENT = {"patch_size": 64, "patch_size_level0": 128, "level0_magnification": 40, "name": "a"}
TRIDENT |= {"target_magnification": 20, "level0_width": WIDTH, "level0_height": HEIGHT}
HS2P = {"read_level": 0, "read_tile_size_px": 64, "requested_tile_size_px": 32, "n_tiles": 4}
HS2P |= {"sample_id": "a", "image_path": "a.tiff", "dimensions": [WIDTH, HEIGHT]}
HS2P |= {"level_downsamples": [1, 2], "tile_size_lv0": 64, "spacing_at_level_0": 0.5}
LISTS = [
    "sample_id,image_path,mask_path,spacing_at_level_0\n007,../a.tiff,m.png,0.5\nb,b.svs,,\n",
    'Cohort\n\nWSI;MPP\n"../a.tiff";0,25\n',
    "slide_id\n../a\nb.1\n",
]
TABLES = ["x,y\n64,0\n0,128\n", "Tiles\r\nY;X\r\n0;64,0\r\n", "6.4e+01 0.0e+00\n0 128\n"]


def damage(random: Random, path: Path) -> None:
    data = bytearray(path.read_bytes())
    for _ in range(random.choice([1, 1, 2, 8])):
        at, token, kind = random.randint(0, len(data)), random.choice(TOKENS), random.random()
        if kind < 0.4:
            data[at : at + 1] = random.randbytes(1)
        elif kind < 0.6:
            data[at : at + len(token)] = token
        elif kind < 0.85:
            data[at:at] = token
        else:
            del data[at : at + random.choice([1, 8, len(data)])]
    path.write_bytes(data)


def odd_fields(random: Random, fields: dict[str, Any]) -> dict[str, Any]:
    fields = dict(fields)
    for name in random.sample(sorted(fields), random.choice([0, 1, 1, 3])):
        fields[name] = random.choice(VALUES)
        if random.random() < 0.3:
            del fields[name]
    return fields


def odd_points(random: Random) -> Any:
    if random.random() < 0.7:
        return POINTS
    points = np.resize(POINTS, random.choice([(4, 2)] * 6 + [(), (0,), (0, 2), (4,), (2, 2, 2)]))
    points = points.astype(float)
    points.reshape(-1)[:1] = random.choice(NUMBERS)
    with np.errstate(all="ignore"):
        return points.astype(
            random.choice(["f2", ">f4", "f8", "g", "u1", "u8", "i8", "?", "c8", "S4"])
        )


def hdf5(random: Random, folder: Path) -> Path:
    with h5py.File(folder / "a.h5", "w") as file:
        points = odd_points(random)
        chunked = points.shape == (4, 2) and random.random() < 0.5
        coords = file.create_dataset("coords", data=points, chunks=(1, 2) if chunked else None)
        coords.attrs.update(odd_fields(random, random.choice([CLAM, TRIDENT])))
    return folder / "a.h5"


def older_clam(random: Random, folder: Path) -> Path:
    with h5py.File(folder / "a.h5", "w") as file:
        file["coords"] = odd_points(random)
        shape = random.choice([(4, 8, 8, 3)] * 4 + [(), (4,), (4, 0, 0, 3)])
        file.create_dataset("imgs", shape, "u1").attrs.update(odd_fields(random, OLDER_CLAM))
    return folder / "a.h5"


def dicom(random: Random, folder: Path) -> Path:
    instance = pydicom.Dataset()
    instance.update(DICOM)
    instance.save_as(path := folder / "a.dcm", implicit_vr=True, enforce_file_format=True)
    return path


def hs2p(random: Random, folder: Path) -> Path:
    archive, meta = folder / "a.coordinates.npz", folder / "a.coordinates.meta.json"
    columns = odd_points(random).T
    x, y = columns if columns.shape[:1] == (2,) else (columns, columns)
    random.choice([np.savez, np.savez_compressed])(archive, x=x, y=y, tile_index=np.arange(4))
    fields = odd_fields(random, HS2P)
    meta.write_text(json.dumps(random.choice([fields, {"tiling": fields}])))
    return random.choice([archive, meta])


def npy(random: Random, folder: Path) -> Path:
    np.save(folder / "a.npy", odd_points(random))
    return folder / "a.npy"


def table(random: Random, folder: Path) -> Path:
    (folder / "a.csv").write_text(random.choice(TABLES), random.choice(["utf-8", "utf-16"]))
    return folder / "a.csv"


def slide_list(random: Random, folder: Path) -> Path:
    (folder / "list.csv").write_text(
        random.choice(LISTS), random.choice(["utf-8"] * 3 + ["utf-16"])
    )
    return folder / "list.csv"


def mask(random: Random, folder: Path) -> Path:
    pixels = np.tri(HEIGHT // 8, WIDTH // 8, dtype=np.uint8) * random.choice([1, 255])
    if random.random() < 0.5:
        compression = random.choice([None, "lzw", "zlib", "jpeg"])
        tile = random.choice([None, (32, 32)])
        tifffile.imwrite(folder / "m.tif", pixels, tile=tile, compression=compression)
        return folder / "m.tif"
    name, mode = random.choice([("m.jpg", "L"), *(("m.png", m) for m in ("1", "L", "P", "RGBA"))])
    Image.fromarray(pixels).convert(mode).save(folder / name)
    return folder / name


def vendor_slide(random: Random, folder: Path) -> Path:
    """With tiny blocks, so that most damage falls on the file's structure."""
    kind, size = random.choice(["philips", "ndpi", "dicom", "dicom"]), (32, 32)
    pixels = np.full((8 if kind == "ndpi" else 16, 16, 3), (200, 90, 160), np.uint8)
    jpeg = bytes(imagecodecs.jpeg8_encode(pixels, subsampling="444", optimize=True))
    if kind == "philips":
        levels = [(1, size, [jpeg, b"", jpeg, jpeg]), (2, (16, 16), [jpeg])]
        return write_philips(folder / "a.tiff", levels, (16, 16))
    if kind == "ndpi":
        return write_ndpi(folder / "a.ndpi", [NdpiLevel(size, [jpeg] * 8)])
    j2k = bytes(imagecodecs.jpeg2k_encode(pixels, codecformat="j2k"))
    frame, syntax, colours = random.choice(
        [
            (jpeg, pydicom.uid.JPEGBaseline8Bit, "YBR_FULL_422"),
            (j2k, pydicom.uid.JPEG2000Lossless, "YBR_RCT"),
        ]
    )
    return write_dicom_level(
        *(folder / "a.dcm", size, (16, 16), [frame] * 4),
        corners=random.choice([None, [(0, 0), (16, 16), (16, 0), (0, 16)]]),
        table=random.choice(["basic", "extended", None]),
        syntax=syntax,
        PhotometricInterpretation=colours,
    )


WRITERS: list[Callable[[Random, Path], Path]] = [
    hdf5,
    older_clam,
    hs2p,
    npy,
    table,
    slide_list,
    dicom,
    mask,
    vendor_slide,
]


def read_by_blocks(path: str) -> None:
    """DICOM is kept from OpenSlide, which some damaged files crash."""
    if not path.endswith(".dcm"):
        level = (header := read_header(path)).levels[0]
        index = block_index(header, level)
    elif instance := parse_instance(path):
        check_level(path, instance.size, instance.block)
        level, index = Level(0, *instance.size, 1.0, instance.block), index_of(instance)
    else:
        return
    Access(Source(path, level, 32), index, None).read(np.array([[0, 0]]))


def read(writer: object, path: Path, slide: Path) -> None:
    if writer is vendor_slide:
        with suppress(UnsupportedLayoutError):
            read_by_blocks(str(path))
        return
    if writer in (slide_list, dicom):
        given = (
            Settings(slide=(str(path.parent),)) if writer is dicom else Settings(manifest=str(path))
        )
        entries = gather_slides(given)
        assert len({entry.id for entry in entries}) == len(entries) > 0
        assert not any("/" in entry.id or "\0" in entry.id + entry.path for entry in entries)
        return
    settings = Settings(mask=str(path)) if writer is mask else Settings(coords=str(path))
    prepared = prepare_slide(SlideRequest(0, str(slide), settings, 64, 16, 1, None))
    assert (prepared.coords < (WIDTH, HEIGHT)).all()
    assert sum(map(len, prepared.plan.batches)) == len(prepared.coords)


def run_case(random: Random, folder: Path, slide: Path) -> str:
    writer = random.choice(WRITERS)
    path = writer(random, folder)
    if random.random() < (
        0.95 if writer in (table, slide_list, dicom, mask, vendor_slide) else 0.5
    ):
        damage(random, path)
    with warnings.catch_warnings(record=True, action="always") as warned:
        try:
            read(writer, path, slide)
            outcome = "read"
        except InputError as error:
            assert len(str(error).encode().splitlines()) == 1, "the message is not one line"
            outcome = "refused"
    assert not warned, warned[0]
    return f"{writer.__name__} {outcome}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run only this one")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    faulthandler.enable()
    root = Path(tempfile.mkdtemp(prefix="wsiprof-fuzz-"))
    print(f"a case that crashes or hangs is left in {root}", flush=True)
    slide = root / "a.tiff"
    with tifffile.TiffWriter(slide) as file:
        for level in (0, 1):
            pixels = np.full((HEIGHT >> level, WIDTH >> level, 3), (200, 90, 160), np.uint8)
            file.write(pixels, tile=(128, 128), compression="jpeg", subfiletype=level)

    outcomes: Counter[str] = Counter()
    case, deadline = arguments.case or 0, time.monotonic() + arguments.seconds
    while time.monotonic() < deadline and arguments.case in (None, case):
        (folder := root / str(case)).mkdir()
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        try:
            outcomes[run_case(Random(f"{arguments.seed} {case}"), folder, slide)] += 1
            shutil.rmtree(folder)
        except Exception:
            outcomes["failed"] += 1
            print(f"--seed {arguments.seed} --case {case}: {traceback.format_exc(-2)}")
        case += 1
    faulthandler.cancel_dump_traceback_later()
    print(", ".join(f"{count:,} {outcome}" for outcome, count in sorted(outcomes.items())))
    if not outcomes["failed"]:
        shutil.rmtree(root)
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())

"""What the user asked for. A None here is chosen from the machine, the model or the slide."""

import math
import re
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from typing import Literal, TypeVar

from wsiprof.errors import InputError
from wsiprof.units import parse_size

DEFAULT_MPP = 0.5
MAX_TILE_SIZE = 8192
MAX_WORKERS = 512
MAX_MODELS = 16
DEVICES = r"all|(cpu|cuda(:\d+)?)(,(cpu|cuda(:\d+)?)){0,63}"

#: By convention, a 20x objective gives 0.5 µm/px.
MPP_AT_1X = 10.0
#: What --weights takes besides a file.
WEIGHT_WORDS = ("auto", "pretrained", "random")

Precision = Literal["fp32", "fp16", "bf16", "autocast-fp16", "autocast-bf16", "fp8"]
ToolName = Literal["clam", "trident", "stamp"]
ReaderChoice = Literal["auto", "blocks", "openslide"]
Interpolation = Literal["bilinear", "bicubic"]
_Value = TypeVar("_Value")


class Role(Flag):
    """What a setting does to a run's result. One with no role changes only its speed.

    Resuming, merging ranks, trials and `compare` all go by these, and keep no lists of their own.
    """

    #: Changes the vector that a tile becomes.
    MODEL = auto()
    #: Changes the tiles of every slide.
    TILES = auto()
    #: Corrects what a slide says of itself, so like embeddings may differ in it.
    SPACING = auto()
    #: Changes how much of the work is done.
    AMOUNT = auto()
    #: Changes the result only by rounding, so the work is the same.
    ROUNDING = auto()
    #: Says where things are or what may be replaced, which `compare` does not show.
    PLACE = auto()
    RESULT = MODEL | TILES | SPACING | AMOUNT


def _setting(default: _Value, role: Role) -> _Value:
    return field(default=default, metadata={"role": role})


def settings_with(role: Role) -> list[str]:
    """The names of the settings that have any of these roles."""
    return [each.name for each in fields(Settings) if each.metadata.get("role", Role(0)) & role]


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of one run. A new one also needs a topic in cli/options.py.

    Parameters
    ----------
    slide
        Slides, or folders that are searched with their subfolders. You can repeat the flag.
    manifest
        A CSV list of slides, as hs2p, TRIDENT or CLAM take it. With --slide FOLDER, its names are
        looked up there.
    coords
        Take the tiles' positions from a file of CLAM, TRIDENT, hs2p or slide2vec, or from an x,y
        CSV or npy file. For several slides, give a folder of such files.
    mask
        An image or a GeoJSON file that shows where the tissue is. For several slides, give a folder
        of them.
    patch_size
        A tile's edge in pixels at the chosen scale, before it is resized for the model. Default:
        --tile-size, or with --like the size that the model's makers use.
    tile_size
        A tile's edge as the model gets it. Default: the model's input size, divided by the crop.
    overlap
        The share of a tile that overlaps its neighbour, from 0 to 0.99. Default: 0.
    mag
        The tiles' scale as a magnification: 20 is 0.5 µm/px.
    mpp
        The tiles' spacing in microns per pixel. Default: 0.5, which is about 20x.
    level
        Read this pyramid level as it is, instead of choosing by --mag or --mpp.
    slide_mpp
        The true level-0 spacing of every slide, whatever its file states.
    fallback_mpp
        The level-0 spacing of the slides that state none, or an implausible one.
    min_tissue
        Keep a tile if at least this share of it is tissue. 0 keeps every tile. Default: 0.1.
    max_tiles
        Stop after this many tiles.
    duration
        Stop this many seconds after the first batch.
    loop
        Read the slides again and again until the duration is up.
    model
        A preset (see `wsiprof models`), a timm name, hf-hub:ID, module:factory, or none to time
        reading alone. Default: resnet50.
    weights
        pretrained, random or a file. Default: auto, which is pretrained if possible, else random.
    also_model
        A further model to run on the same tiles, as NAME or NAME=WEIGHTS. You can repeat the flag.
        Each model then saves in a folder of its own.
    output_key
        For a model that returns a dict or a tuple: the key, or the position from 0, of its
        features.
    like
        Read, resize and save the tiles as this tool does, so that its own code reads the result.
    check_against
        First compare a sample of the features that another tool saved in this folder with this
        run's, and stop if they differ.
    interpolation
        How a tile is resized for the model. Default: the preset's own, else bilinear.
    crop
        The share of a tile's edge that the model sees, around its centre, as in 0.875. Default: the
        preset's own, else 1.
    device
        cpu, cuda or cuda:N; several, as in cuda:0,cuda:1; or all. Default: the first GPU, if any.
    precision
        The model's number format. With autocast, only its matrix products are in 16 bits. fp8 is
        for ViTs, and is faster but less exact. Default: fp32 on a CPU.
        On a GPU it is fp16 unless that proves inexact, or with --like the tool's.
    batch_size
        Tiles in a batch. Default: 16 for a model on a CPU, else 256.
    workers
        How many processes read tiles. With 0, the model's own process reads them. Default: chosen
        from the usable cores and memory. With --decode gpu they are threads, 2 by default.
    prefetch
        Batches read ahead of the model. Default: enough to keep every worker busy.
    reader
        blocks decodes each stored block once; openslide reads a region per tile.
        Default: auto, which is blocks where the format allows.
    supertile
        For the openslide reader: read NxN tiles at once. Default: 1, but where blocks cannot read a
        slide, each worker takes 8x8 tiles.
    openslide_cache
        For the openslide reader: each worker's cache, such as 1GiB. Default: OpenSlide's 32MiB,
        or up to 256MiB where blocks cannot read a slide.
    decode
        Where JPEG and JPEG 2000 blocks are decoded. Default: auto, which is on the GPU for the
        slides on which the cores cannot keep up, but cpu with --like, --check-against,
        --serial-copy or few --workers.
    compile
        Fuse a ViT's kernels, or compile another model with torch.compile.
        Embeddings change by rounding.
    serial_copy
        Do not copy the next batch to the GPU while the model runs. This shows what overlapping
        the two gains.
    stacks
        Sample Python stacks through the whole run, for the Stacks view.
    kernel_trace
        After the run, trace one more second of the loop with torch.profiler.
    cache_policy
        Before the run, warm reads the slides into the page cache, and drop evicts them.
        fresh-reader matters only to bench. Default: leave the cache as it is.
    stage
        Copy the slides into this folder first, and remove the copies afterwards.
    embeddings
        Write each slide's features and coordinates to an .h5 file in this folder.
    force
        Replace an existing session or embeddings. With --resume, nothing is replaced.
    resume
        Skip the slides whose embeddings are finished, if those have the same settings. An existing
        session is kept under another name.
    sample
        Time a few tiles of this many slides, and project the whole cohort's cost. --max-tiles then
        counts for each slide.
    share
        Process only a part of the slides: 0/4 is the first of four parts, and off takes them all.
        Default: auto, which follows torchrun, srun or a Slurm job array.
    keep_detail
        Keep every reading of a long run. By default its quiet stretches are summarised, so that
        the session stays small.
    """

    slide: tuple[str, ...] = _setting((), Role.PLACE)
    tile_size: int | None = _setting(None, Role.MODEL)
    overlap: float = _setting(0.0, Role.TILES)
    mpp: float | None = _setting(None, Role.TILES)
    level: int | None = _setting(None, Role.TILES)
    slide_mpp: float | None = _setting(None, Role.SPACING)
    fallback_mpp: float | None = _setting(None, Role.SPACING)
    min_tissue: float = _setting(0.1, Role.TILES)
    max_tiles: int | None = _setting(None, Role.AMOUNT)
    duration: float | None = _setting(None, Role.AMOUNT)
    loop: bool = False
    model: str = _setting("resnet50", Role.MODEL)
    weights: str = _setting("auto", Role.MODEL)
    interpolation: Interpolation | None = _setting(None, Role.MODEL)
    crop: float | None = _setting(None, Role.MODEL)
    device: str | None = None
    precision: Precision | None = _setting(None, Role.MODEL | Role.ROUNDING)
    batch_size: int | None = None
    workers: int | None = None
    prefetch: int | None = None
    reader: ReaderChoice = "auto"
    supertile: int = 1
    openslide_cache: str | None = None
    serial_copy: bool = False
    embeddings: str | None = None
    force: bool = _setting(False, Role.PLACE)
    stacks: bool = False
    kernel_trace: bool = False
    decode: Literal["auto", "cpu", "gpu"] = "auto"
    compile: bool = _setting(False, Role.MODEL | Role.ROUNDING)
    cache_policy: Literal["warm", "fresh-reader", "drop"] | None = None
    stage: str | None = None
    manifest: str | None = _setting(None, Role.PLACE)
    coords: str | None = _setting(None, Role.TILES | Role.PLACE)
    mask: str | None = _setting(None, Role.TILES | Role.PLACE)
    resume: bool = _setting(False, Role.PLACE)
    sample: int | None = _setting(None, Role.AMOUNT)
    share: str = _setting("auto", Role.PLACE)
    keep_detail: bool = _setting(False, Role.PLACE)
    mag: float | None = _setting(None, Role.TILES)
    patch_size: int | None = _setting(None, Role.TILES)
    like: ToolName | None = _setting(None, Role.MODEL)
    output_key: str | None = _setting(None, Role.MODEL)
    also_model: tuple[str, ...] = _setting((), Role.AMOUNT)
    check_against: str | None = _setting(None, Role.PLACE)

    @property
    def target_mpp(self) -> float | None:
        """The spacing that was asked for, in either way."""
        return MPP_AT_1X / self.mag if self.mag else self.mpp

    @property
    def scale_flag(self) -> str:
        return "--mag" if self.mag else "--mpp"

    @property
    def further_models(self) -> list[tuple[str, str]]:
        """Each one's name and weights. Those with none follow --weights, unless that is a file."""
        usual = self.weights if self.weights in WEIGHT_WORDS else "auto"
        parts = (word.partition("=") for word in self.also_model)
        return [(name, weights if is_given else usual) for name, is_given, weights in parts]

    @property
    def input_files(self) -> list[str]:
        """What a run may read beside its slides."""
        weights = [self.weights, *(each for _, each in self.further_models)]
        return [path for path in (*weights, self.manifest, self.coords, self.mask) if path]

    @property
    def openslide_cache_bytes(self) -> int | None:
        return None if self.openslide_cache is None else parse_size(self.openslide_cache)

    @property
    def tunes_openslide(self) -> bool:
        return self.supertile > 1 or self.openslide_cache_bytes is not None

    @property
    def wants_openslide(self) -> bool:
        return self.reader == "openslide" or self.tunes_openslide

    @property
    def may_decode_on_gpu(self) -> bool:
        """Unless it is asked for, not for the options that are about the CPU's way to read."""
        is_tied = self.like or self.check_against or self.serial_copy or self.workers == 0
        return self.decode == "gpu" or (
            self.decode == "auto" and not (is_tied or self.wants_openslide)
        )

    def check(self) -> None:
        """Refuse what is wrong whatever the slide, the model and the machine."""
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (least <= value <= most and math.isfinite(value)):
                allowed = (
                    f"a number from {least} up" if most == math.inf else f"from {least} to {most}"
                )
                raise InputError(f"{flag_of(name)} must be {allowed}, not {value}")
        conflicts = {
            "no slide was given; pass --slide PATH, or try `wsiprof demo`": (
                not self.slide and self.manifest is None
            ),
            "--coords and --mask both choose the tiles; give only one": (
                self.coords is not None and self.mask is not None
            ),
            "--manifest, --coords and --mask each need a path, not empty text": (
                "" in (self.manifest, self.coords, self.mask)
            ),
            "--mag, --mpp and --level each choose the scale; give only one": (
                [self.mag, self.mpp, self.level].count(None) < 2
            ),
            f"--like {self.like} chooses the level as that tool does; give --mag, not --level": (
                self.like in ("trident", "stamp") and self.level is not None
            ),
            "--also-model takes a model's name, or NAME=WEIGHTS": any(
                name in ("", "none") or not weights for name, weights in self.further_models
            ),
            f"--also-model can add at most {MAX_MODELS - 1} models": (
                len(self.also_model) >= MAX_MODELS
            ),
            "--also-model, --output-key and --check-against need a model; name one with --model": (
                self.model == "none" and any((self.also_model, self.output_key, self.check_against))
            ),
            "--check-against and --output-key each need a value, not empty text": (
                "" in (self.check_against, self.output_key)
            ),
            "--supertile and --openslide-cache do not apply to --reader blocks; drop either": (
                self.tunes_openslide and self.reader == "blocks"
            ),
            "--model none makes no embeddings; name a model or drop --embeddings": (
                self.embeddings is not None and self.model == "none"
            ),
            "--model none runs no kernels; name a model or drop --kernel-trace": (
                self.kernel_trace and self.model == "none"
            ),
            "--model none leaves nothing to compile; name a model or drop --compile": (
                self.compile and self.model == "none"
            ),
            "--decode gpu needs the blocks reader; drop it or the options for OpenSlide": (
                self.decode == "gpu" and self.wants_openslide
            ),
            "--decode gpu needs a GPU; drop it or --device cpu": (
                self.decode == "gpu" and "cpu" in (self.device or "")
            ),
            "--decode gpu needs from 1 to 8 decoding threads; change or drop --workers": (
                self.decode == "gpu" and self.workers is not None and not 1 <= self.workers <= 8
            ),
            "--slide, --stage and --embeddings each need a path, not empty text": (
                "" in (*self.slide, self.embeddings, self.stage)
            ),
            "--loop repeats the tiles for a time; add --duration SECONDS": self.loop
            and not self.duration,
            "--loop would embed each tile many times; drop it or --embeddings": (
                self.loop and self.embeddings is not None
            ),
            "--resume skips slides whose embeddings are saved; add --embeddings DIR": (
                self.resume and self.embeddings is None
            ),
            "--sample runs only a few tiles of each slide; drop it, or --embeddings and --loop": (
                self.sample is not None and (self.embeddings is not None or self.loop)
            ),
            f"--share must be auto, off or RANK/COUNT, as in 0/4, not {self.share!r}": (
                not re.fullmatch(r"auto|off|[0-9]{1,6}/[0-9]{1,6}", self.share)
            ),
            f"unknown device {self.device!r}; use cpu, cuda, cuda:N, a list of them, or all": (
                not re.fullmatch(DEVICES, self.device or "cpu")
            ),
        }
        for message, holds in conflicts.items():
            if holds:
                raise InputError(message)


_RANGES: dict[str, tuple[float, float]] = {
    "tile_size": (1, MAX_TILE_SIZE),
    "patch_size": (1, MAX_TILE_SIZE),
    "mag": (0.01, 1000),
    "overlap": (0, 0.99),
    "mpp": (0.001, 1000),
    "level": (0, math.inf),
    "slide_mpp": (0.001, 1000),
    "fallback_mpp": (0.001, 1000),
    "crop": (0.1, 1),
    "min_tissue": (0, 1),
    "max_tiles": (1, math.inf),
    "sample": (1, math.inf),
    "duration": (0.001, math.inf),
    "batch_size": (1, 65536),
    "workers": (0, MAX_WORKERS),
    "prefetch": (1, math.inf),
    "supertile": (1, 64),
}

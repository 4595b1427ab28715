"""What a session says about its run: the machine, the model and the slides."""

from functools import cached_property
from typing import Any, Literal

import msgspec

from wsiprof.events.origins import ATTACHED, ENGINE, SCRIPT, Origin
from wsiprof.events.saved_settings import SavedSettings, read_settings
from wsiprof.inputs.slide_names import SlideEntry

#: The model of a watched loop in which none has run.
UNSEEN = "unseen"
#: `given` is by --slide-mpp, a slide list or a file of coordinates.
SpacingSource = Literal["stated", "given", "objective power", "fallback"]


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    """The GPU in use. Torch supplies the first five values and NVML the rest."""

    name: str
    uuid: str
    memory_bytes: int
    cuda: str | None = None
    cudnn: int | None = None
    driver: str | None = None
    power_limit_w: float | None = None
    max_sm_clock_mhz: int | None = None
    default_power_limit_w: float | None = None


class Machine(msgspec.Struct, frozen=True, kw_only=True):
    """`usable_cores` is what affinity and the cgroup quota leave of `host_cores`.

    `physical_cores` counts hyperthreads of the allowed cores once. `own_cgroup` is False where the
    run's cgroup is the whole host's.
    """

    host: str
    system: str
    cpu: str | None
    host_cores: int | None
    usable_cores: int
    cpu_quota: float | None
    memory_bytes: int
    libraries: dict[str, str | None]
    gpu: Gpu | None = None
    physical_cores: int | None = None
    own_cgroup: bool | None = None
    shm_free_bytes: int | None = None


class Weights(msgspec.Struct, frozen=True, kw_only=True):
    """`sha256` covers the names and values of the model's tensors, before any cast."""

    kind: Literal["pretrained", "random", "file", "factory"]
    sha256: str
    parameters: int
    source: str | None = None
    revision: str | None = None


class Transform(msgspec.Struct, frozen=True, kw_only=True):
    """A tile is resized to `size` if need be, cut to the central `crop` of its edge, scaled to 0-1,
    then normalised.

    `pooling` is how a preset or a transformers model turns its tokens or maps into one vector.
    Under --like, resizing rounds `as_pillow` does, and may first go bicubically `via` another size.
    """

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: str = "antialiased bilinear"
    pooling: str | None = None
    crop: float = 1.0
    as_pillow: bool = False
    via: int | None = None

    @property
    def input_size(self) -> int:
        return max(1, round(self.size * self.crop))

    @property
    def interpolation(self) -> str:
        return self.resize.removeprefix("antialiased ")


class FurtherModel(msgspec.Struct, frozen=True, kw_only=True):
    """One of --also-model."""

    model: str
    precision: str
    weights: Weights
    transform: Transform


class Engine(msgspec.Struct, frozen=True, kw_only=True):
    """The settings in force, once defaults were chosen. With no model, its facts are None.

    `shm_queue_bytes` is what a full queue of batches takes in /dev/shm, where it is kept there.
    It and the next three are for a watched loop, whose `pin_memory` is None with no DataLoader.
    `decode` and `workers` are the first slide's. Where the GPU decodes, the workers are threads.
    Of a watched model, `dense_share` is the part of its weights that is in matrices, and `tf32`
    whether their products may use TensorFloat-32.
    """

    model: str
    device: str
    batch_size: int | None
    workers: int
    prefetch: int
    tile_size: int | None
    precision: str | None = None
    torch_threads: int | None = None
    weights: Weights | None = None
    transform: Transform | None = None
    shm_queue_bytes: int | None = None
    batch_bytes: int | None = None
    pin_memory: bool | None = None
    libraries: dict[str, str | None] | None = None
    decode: Literal["cpu", "gpu"] = "cpu"
    compiled: bool = False
    dense_share: float | None = None
    tf32: bool | None = None
    further: tuple[FurtherModel, ...] = ()

    @property
    def has_model(self) -> bool:
        return self.model not in ("none", UNSEEN)


class Slide(msgspec.Struct, frozen=True, kw_only=True):
    """A slide and how it is read. `block` and `read_size` are in pixels of `level`.

    Where OpenSlide reads it, either `blocks_refusal` says why the blocks reader cannot, or
    `blocks_tile_ns` is what a tile would cost that reader, from a sample, in `blocks_jobs` jobs.
    A worker's first job would take `blocks_first_job_ns` longer, and a fixed decode took
    `reference_ns` meanwhile. `crowding` is how many times longer a decode took with every core
    decoding than alone. Of a watched slide, only what its library said is known.
    `overview_ns` is the part of `tiling_ns` that built the overview. `tiles_from` is the file of
    coordinates or the mask that chose the tiles. `tiles_available` is set where only some are run;
    in a --sample, each of those needs `extra_decoding` times the blocks that it would among all.
    `mpp_source` is where `slide_mpp` came from. `jpeg` is whether a watched slide's blocks are.
    The engine has `workers` processes or threads `decode` the slide. Beside a GPU, it first samples
    a core's time to decode a tile, `cpu_tile_ns`, and `gpu_refusal` says why the GPU cannot.
    """

    id: str
    path: str
    vendor: str
    synthetic: bool
    file_bytes: int | None
    fingerprint: str | None
    width: int
    height: int
    slide_mpp: float | None
    level: int
    downsample: float
    block: tuple[int, int] | None
    read_size: int | None
    tile_mpp: float | None
    tiles: int | None
    batches: int | None
    coords_sha256: str | None
    reader: Literal["blocks", "openslide", "tiffslide", "cucim"]
    blocks_refusal: str | None
    blocks_tile_ns: int | None
    supertile: int
    openslide_cache_bytes: int | None
    tiling_ns: int | None
    blocks_jobs: int | None = None
    reference_ns: int | None = None
    crowding: float | None = None
    blocks_first_job_ns: int | None = None
    overview_ns: int | None = None
    tiles_from: str | None = None
    tiles_available: int | None = None
    extra_decoding: float | None = None
    mpp_source: SpacingSource | None = None
    jpeg: bool | None = None
    codec: Literal["jpeg", "jpeg2000", "other"] | None = None
    decode: Literal["cpu", "gpu"] | None = None
    workers: int | None = None
    cpu_tile_ns: int | None = None
    gpu_refusal: str | None = None

    @property
    def codec_name(self) -> str:
        return {"jpeg": "JPEG", "jpeg2000": "JPEG 2000"}.get(self.codec or "", "its blocks")

    @property
    def gpu_can_decode(self) -> bool:
        return bool(self.cpu_tile_ns) and not self.gpu_refusal

    @property
    def read_edge(self) -> int:
        """`read_size`, which only `attach` may not know."""
        assert self.read_size is not None
        return self.read_size


class SlideMap(msgspec.Struct, frozen=True, kw_only=True):
    """A JPEG thumbnail, and for each of its pixels the batch and the worker batch that cover it.

    The two grids are zlib-compressed little-endian int32, row by row, with -1 for no tile.
    `left_out` is compressed too, and has a byte for each pixel: 1 for ink or a dark border.
    """

    width: int
    height: int
    thumbnail: bytes
    batch_grid: bytes
    job_grid: bytes
    left_out: bytes | None = None


class ThreadStack(msgspec.Struct, frozen=True, kw_only=True):
    """`frames` are innermost first. A thread that is not `running` is asleep or blocked."""

    name: str
    running: bool
    owns_gil: bool
    frames: list[str]


class Kernel(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    calls: int
    total_ms: float


class KernelTrace(msgspec.Struct, frozen=True, kw_only=True):
    """A window under torch.profiler, which inflates it. Fractions are of its `seconds`.

    On a CPU the kernels are torch's operators, and there are no copies.
    """

    seconds: float
    tiles: int
    compute_fraction: float
    host_to_device_fraction: float | None
    device_to_host_fraction: float | None
    overlap_fraction: float | None
    host_to_device_bytes_per_tile: float | None
    device_to_host_bytes_per_tile: float | None
    top_kernels: list[Kernel]


class Share(msgspec.Struct, frozen=True, kw_only=True):
    """This run's share of a cohort is every `count`-th slide, from number `rank`.

    With a `launch`, which names the tasks that see each other's claims, it only begins with those.
    `cohort_sha256` covers the ids of all of them. `sharing` ranks use the same cores.
    """

    rank: int
    count: int
    launcher: str
    job: str | None
    cohort_slides: int
    cohort_sha256: str
    local_rank: int | None = None
    sharing: int = 1
    launch: str | None = None


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    """The cohort that the run's slides were drawn from."""

    slides: int
    file_bytes: int


class Resume(msgspec.Struct, frozen=True, kw_only=True):
    """`skipped` slides were finished, and are not among the run's.

    In a launch they are counted over all the slides that were given, and `own` of them were done by
    an earlier attempt of this task. Another `doubtful` must be opened to tell.
    `examples` has an embeddings file for each way in which the model was run. `unmarked`, in
    sessions of version 0.1, is one whose tiling could not be checked.
    """

    skipped: int
    doubtful: int
    examples: list[str]
    unmarked: str | None = None
    own: int = 0


class Run(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """A journal's header has what is known at the start; a finished session has all of it.

    Event times count from `started_at`, when the monotonic clock read `monotonic_origin_ns`.
    `limits` maps each thing that was not measured, or only estimated, to the reason.
    A `watched` run is somebody's own command, which is in `settings`. If that was running already,
    `attached` is its pid. `listed` has what a slide list said of each of `slide_paths`. `devices`
    has one for each lane of a --device list.
    """

    id: str
    started_at: str
    monotonic_origin_ns: int
    wsiprof_version: str
    wsiprof_commit: str | None
    command: list[str]
    recorder_pid: int | None = None
    settings: dict[str, Any]
    slide_paths: list[str]
    machine: Machine
    engine: Engine | None = None
    slides: list[Slide] = []
    limits: dict[str, str] = {}
    watched: bool = False
    attached: int | None = None
    listed: list[SlideEntry] = []
    devices: list[str] = []
    share: Share | None = None
    sample: Sample | None = None
    resume: Resume | None = None

    @property
    def origin(self) -> Origin:
        return ATTACHED if self.attached else SCRIPT if self.watched else ENGINE

    @cached_property
    def typed_settings(self) -> SavedSettings:
        return read_settings(self.settings)


class Staging(msgspec.Struct, frozen=True, kw_only=True):
    """What `--stage` copied."""

    folder: str
    bytes: int
    seconds: float

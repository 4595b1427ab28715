"""Every number that an alert or a verdict turns on. docs/verdicts.md explains them."""

from wsiprof.units import MIB, MS, SECOND

#: Raise this whenever the same events could give another summary. Cached ones are then redone.
RULES_VERSION = 9

STALL_MIN_NS = SECOND
STALL_MEDIANS = 5
STALL_HISTORY = 31
WATCHED_FIRST_BATCH_NS = 30 * SECOND
#: A DataLoader's workers end their batches together, so a wait of a few jobs is no stall.
STALL_JOBS = 3
#: A job that is attached to stands still while it uses less of a core than this, and no GPU.
STANDSTILL_CORES = 0.03
STANDSTILL_NS = 2 * SECOND

#: The live verdict and headline figures cover this much of the recent past.
RECENT_NS = 10 * SECOND
VERDICT_MIN_NS = 250 * MS
#: `attach` divides time into slices of this length.
SLICE_NS = 500 * MS
#: A slide that was sampled for less than this has too few samples for a verdict of its own.
SAMPLED_SLIDE_NS = 5 * SECOND

STARVED_WAIT = 0.10
MODEL_FORWARD = 0.80
MODEL_OF_CEILING = 0.60
#: A watched loop whose workers can keep up is model-bound from this share.
MODEL_WITH_FAST_WORKERS = 0.65
#: A run this far over its ceiling shows that warm-up was disturbed.
OVER_CEILING = 1.10

#: A cause in the loop holds from this share of its time, and one in the workers of theirs.
LOOP_COST = 0.10
#: Decoding on the GPU is a cause once it takes this share from the model. Less is its usual price.
GPU_DECODE_COST = 0.20
WORKER_SHARE = 0.20
#: Every batch must be stacked, which can take a fifth of a light job.
COLLATE_SHARE = 0.30
#: Some of this is always there: a viewer takes a little CPU, and every batch must be normalised.
CONTENTION_COST = 0.15
PREPROCESS_COST = 0.20
#: Decoding must be done, so only what a remedy would save counts against it, or this if more.
DECODE_FLOOR = 1 / 3
#: A script can also change its reader, or move its transform to the GPU.
WATCHED_DECODE_FLOOR = 2 / 3
UNEXPLAINED_WAIT = 0.50
#: A cause that does not lead is named if it costs this much.
WORTH_NAMING = 0.05

#: Time outside a watched loop leads above this share of the job's work, and is named from that.
OUTSIDE_LEADS = 0.50
OUTSIDE_NAMED = 0.25
OUTSIDE_SECONDS = 1.0
#: Work after the model is saving if it writes this much a tile. A progress bar writes less.
SAVED_BYTES_PER_TILE = 32
#: Work that runs on a core and writes more slowly than this is mostly something else.
SAVED_BYTES_PER_S = 1e6
#: Too many threads are this many for each core, and they queue for this share of their time.
THREADS_PER_CORE = 1.5
THREADS_QUEUEING = 0.30
#: One account of slow storage is believed if it is this many times steadier than the other.
STORAGE_STEADIER = 1.5

SLOW_FIRST_PASS = 3
#: Among this many batches, the longest garbage collection is left out.
GC_BATCHES = 10
WORKERS_BUSY = 0.70
#: Workers that are this busy behind a slow loop are a second fault.
HIDDEN_BUSY = 0.40
AMPLIFICATION = 4.0
FAULTS_PER_TILE = 1000

QUOTA_THROTTLED = 0.10
MEMORY_PSI = 0.05
MEMORY_SHARE = 0.10
#: PSI averages over busy cores, so it reads lower than the stall of the tasks that suffer.
MEMORY_STALL_PER_PSI = 3.0
#: Host PSI needs this share of the workers' bytes to have missed the page cache, or major faults.
MEMORY_FROM_DISK = 0.10
MAJOR_FAULTS_PER_SECOND = 20

GIL_WAIT_NS = 2 * MS
GIL_PROBES = 0.30

GPU_THROTTLED_SAMPLES = 0.30
#: A power cap is a fault only where the limit was set under this share of the card's default.
GPU_LOWERED_POWER = 0.90

GROWTH_MIN_NS = 10 * SECOND
#: `attach` may come while a loader fills its queue, which takes CLAM a quarter of a minute.
SAMPLED_GROWTH_MIN_NS = 60 * SECOND
GROWTH_PARTS = 5
GROWTH_BYTES = 200 * MIB

#: An outlier takes this many times as long as it would at the median slide's rate.
OUTLIER_TIMES = 2
OUTLIER_LOST_SECONDS = 0.5
STRAGGLER_SHARE = 0.75
STRAGGLER_SECONDS = 1.0

WORKER_HEADROOM = 1.2
#: A watched loop is advised the fewest workers that reach this share of the best rate.
NEARLY_BEST = 0.98
#: No rate is foretold from costs that miss the measured rate by more than these factors.
PIPELINE_FIT = (0.5, 2.0)
MAX_WAITING_WORKERS = 64
MAX_BATCH_SIZE = 1024
#: What a second hyperthread adds to a core that is decoding.
HYPERTHREAD_GAIN = 0.25
#: For a watched loop. A tile costs this many decodes of its own pixels in OpenSlide, on top of
#: the blocks that it decodes; this many with reader=blocks; and this many in all in `read_tiles`.
OPENSLIDE_PAINTING = 3.5
SERVED_PAINTING = 0.5
BLOCKS_READER_COST = 1.3
#: Resizing, normalising and stacking a tile cost at most this many times what reading it does.
ORDINARY_TRANSFORM = 2.0
#: Copies to an H100. A worker's batch arrives in shared memory that has yet to be mapped.
PAGEABLE_BYTES_PER_S = 2e9
PINNED_BYTES_PER_S = 35e9
#: From `read_tiles` to the model's input: the copy of a tile's bytes, and resizing it there.
READ_TILES_BYTES_PER_S = 6e9
#: Its workers start once in a command.
READ_TILES_START_NS = SECOND
#: Two builds of one encoder differ by this share of their weights, as in a token that is unused.
SAME_PARAMETERS = 0.005
#: What autocast gains: over TensorFloat-32, and over plain fp32 on two kinds of card.
AUTOCAST_OVER_TF32 = 1.6
AUTOCAST_DATA_CENTRE = 6.5
AUTOCAST_ELSEWHERE = 3.0

#: What --compile and FP8 gain a plain ViT over fp16, by benchmarks/faster_models.py on an H100.
FUSED_GAIN, FP8_GAIN = 1.25, 1.7
#: What decoding a pixel takes from a model, on a card that sustains `GPU_DECODE_TFLOPS`.
GPU_DECODE_NS_A_PIXEL, GPU_DECODE_TFLOPS = {"jpeg": 0.06, "jpeg2000": 0.12}, 650

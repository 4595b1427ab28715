"""Every number that an alert or a verdict turns on. docs/verdicts.md explains them."""

from wsiprof.units import MS, SECOND

#: Raise this whenever the same events could give another summary. Cached ones are then redone.
RULES_VERSION = 1

STALL_MIN_NS = SECOND
STALL_MEDIANS = 5
STALL_HISTORY = 31

#: The live verdict and headline figures cover this much of the recent past.
RECENT_NS = 10 * SECOND
VERDICT_MIN_NS = 250 * MS

STARVED_WAIT = 0.10
MODEL_FORWARD = 0.80
MODEL_OF_CEILING = 0.60
#: A run this far over its ceiling shows that warm-up was disturbed.
OVER_CEILING = 1.10
#: A GPU this much less busy than its forward share is waiting for kernel launches.
LAUNCH_GAP = 0.10

WORKERS_BUSY = 0.70
WORKERS_ON_CPU = 0.60
AMPLIFICATION = 4.0
WORKER_HEADROOM = 1.2

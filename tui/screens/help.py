"""The keys, and each metric in a sentence."""

from wsiprof.tui.screens.dialog import Dialog

_KEYS = (
    ("1-9 tab, l", "Switch view; or lane or rank, where there are several."),
    ("space", "Pause or play. At the end of a run, play it from the start."),
    ("← →", "Step back or forward. With shift, or pgup and pgdn, go ten times as far."),
    ("home, end", "Go to the start, or back to now."),
    ("+ - 0", "Zoom the time axis in or out, or reset it."),
    ("< >", "Play slower or faster."),
    ("n p", "Go to the next or the previous alert."),
    ("e", "Show the evidence for the verdict, and all notices."),
    ("h g, s k", "Map: read cost, block grid. Stacks: call tree, kernels."),
    ("s ↑ ↓ enter", "In a list: sort, select, go there."),
    ("t, ctrl+p", "Next theme; the command palette."),
    ("q", "Quit. A live run can be stopped and saved, or left running."),
    ("ctrl+c", "Stop the run, save it and quit."),
    ("mouse", "Click a tab, key, row or chart. The wheel zooms, or moves in a list."),
)
_METRICS = (
    ("throughput", "Tiles finished per second of the loop's wall time."),
    ("ceiling", "The rate of the model alone, timed in warm-up with no reading."),
    ("GPU busy", "The share of time in which one of this run's kernels was running."),
    ("loader wait", "Time in which the model had nothing to do because no batch was ready."),
    ("copy", "Moving a batch to the GPU, which mostly overlaps the batch before it."),
    ("copy wait", "The part of the copy that the model had to wait for; ready_wait in reports."),
    (
        "preprocess",
        "Resizing and normalising; in your own loop, all between a batch and the model.",
    ),
    ("GPU decode", "The time that decoding blocks on the GPU took from the model."),
    ("forward", "The model's forward pass."),
    ("write", "Fetching and saving embeddings; in your own loop, all that follows the model."),
    ("other", "The loop's time that is in no stage."),
    ("amplification", "Pixels decoded for each pixel that ends up in a tile; also shown as reads."),
    ("job", "One worker's unit of work: a few blocks or regions, read and cut into tiles."),
    ("open", "Opening the slide in a worker."),
    ("storage, decode", "A job's time fetching bytes and decoding them; read is both together."),
    ("transform", "In your own loop: a job's time outside the slide library."),
    ("queueing", "A worker's time in a job that is spent waiting for a core."),
    ("blocked", "A worker's time in a job that is neither on a core nor waiting for one."),
    ("total, own", "In Stacks: a thread's time in a function with its callees, and without."),
    ("busy", "The share of time that a worker is in a job, or the loop is not waiting."),
    ("queue", "Batches that were ready and waiting when the loop took one."),
    ("mean, p95", "The average time, and the time that 95 in 100 stay under."),
    ("stall", "No batch for 1 s and five times the usual interval, or a stopped or dead worker."),
    (
        "PSI some, full",
        "The share of time in which some task, or every task, waited for a resource.",
    ),
    ("GPU utilisation", "NVML's figure for the whole device, counting copies and other processes."),
    ("throttling", "Why the GPU's clock is held down; a power cap is normal at full load."),
    ("CPU, RSS", "Cores and memory used by the engine and all its workers."),
    ("page faults", "Pages of memory mapped each second; major ones had to come from storage."),
    ("outlier", "In Slides, marked !: a slide that runs at under half the median slide's rate."),
    ("rolled up", "In a long run, quiet stretches keep their sums but not each batch."),
    ("n/a", "Not measured. The Alerts view gives the reason under limits."),
)


def help_dialog() -> Dialog:
    return Dialog("Help", [("Keys", _KEYS), ("Metrics", _METRICS)])

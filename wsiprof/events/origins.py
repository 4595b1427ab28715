"""The sources of a run's events: what each can measure, and what its things are called.

Nothing that reads a session asks which source it came from. It asks the source's row here.
"""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Words:
    """Parts of sentences, in the terms of whoever ran the job."""

    #: What is shown for the model of a run that has none, and as the title of one with no slide.
    no_model: str
    no_slides: str
    #: Why a run has no picture of a slide yet: "The slide appears once ...".
    slide_appears: str
    #: What the loop's `write` stage and a wait at start-up consist of.
    writing: str
    starting: str
    #: Why there is no verdict yet.
    no_loop: str = "No batch has been timed."
    #: How to do what a verdict or a warning asks for.
    run_longer: str
    see_more: str = "Record with --stacks to see where the time goes."
    #: None where the settings say why the GPU is not used.
    use_gpu: str | None
    #: None where a run with no model was meant to have none.
    mark_model: str | None


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Why a figure is missing or only estimated, where the source is the reason."""

    tiles: str | None = None
    ceiling: str | None = None
    no_model: str | None = None
    no_reads: str | None = None
    read_amplification: str | None = None


@dataclass(frozen=True, kw_only=True)
class Origin:
    #: Which of a cause's remedies apply.
    remedies: Literal["engine", "script"]
    #: wsiprof wrote the loop, so knows its phases and that it does little but feed the model.
    #: Otherwise the job is somebody's command, whose model is only seen as it runs.
    own_loop: bool
    #: The slides are listed at the start, and each is tiled and given to one lane. Otherwise they
    #: are seen as they are read, with no map and no end in sight, and lanes may share them.
    plans_slides: bool
    #: The model is run alone before the loop, which gives the ceiling and hastens its first pass.
    warms_up: bool
    #: A job is a dataset's batch, whose transform and collation are timed apart from its reads.
    times_dataset: bool
    #: The starts of loaders, the gaps between them and the job's named stages are timed.
    times_loaders: bool
    #: The job is only looked at from outside. A batch or a job stands for a slice of time, with
    #: the shares that samples found in it, and no tile is counted.
    sampled: bool = False
    #: The loop's stages that are known to run on the model's device.
    device_stages: tuple[str, ...]
    words: Words
    limits: Limits


ENGINE = Origin(
    remedies="engine",
    own_loop=True,
    plans_slides=True,
    warms_up=True,
    times_dataset=False,
    times_loaders=False,
    device_stages=("preprocess", "gpu_decode", "forward"),
    words=Words(
        no_model="none (reading alone)",
        no_slides="0 slides",
        slide_appears="its tissue has been found",
        writing="Saving embeddings",
        starting="waiting for a slide to be tiled",
        run_longer="as with --loop --duration 10",
        use_gpu=None,
        mark_model=None,
    ),
    limits=Limits(),
)

SCRIPT = Origin(
    remedies="script",
    own_loop=False,
    plans_slides=False,
    warms_up=False,
    times_dataset=True,
    times_loaders=True,
    device_stages=("forward",),
    words=Words(
        no_model="none seen",
        no_slides="A watched command",
        slide_appears="it is first read",
        writing="Work after the model, such as saving,",
        starting="waiting for a loader to start",
        run_longer="on more tiles",
        use_gpu='move it and its batches with .to("cuda")',
        mark_model='Mark the model with wsiprof.stage("forward").',
    ),
    limits=Limits(
        ceiling="from the model's passes in the loop, since it is never run alone",
        no_model="none ran in torch or ONNX Runtime; wsiprof.stage can mark another kind",
        no_reads="none was seen in OpenSlide, tiffslide or cuCIM, so no slide is described",
        read_amplification="estimated from the block grid and the reader's cache",
    ),
)

ATTACHED = replace(
    SCRIPT,
    sampled=True,
    times_loaders=False,
    words=replace(
        SCRIPT.words,
        no_slides="A running job",
        no_loop="No sample has found the job in a tile loop.",
        run_longer="with a larger --duration",
        see_more="Start the job under `wsiprof run`, which sees more.",
        mark_model=None,
    ),
    limits=Limits(
        tiles="they cannot be counted from outside, so gains are ratios; `wsiprof run` counts them",
        no_reads="no slide's file was found open, so none is described",
        read_amplification="estimated from the slide's header and one read, for tiles in rows",
    ),
)

"""`bench`: the passes to make, and the result that they add up to."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import msgspec

from wsiprof import events as ev
from wsiprof.analysis.report import notices
from wsiprof.bench import ladder
from wsiprof.bench import result as types
from wsiprof.bench.driver import Driver, Trial, interruptible
from wsiprof.errors import InputError, RunError
from wsiprof.events.facts import Run
from wsiprof.probes import page_cache
from wsiprof.protocol import RungName, TrialRequest
from wsiprof.record.engine.staging import staged
from wsiprof.settings import Settings

RUNGS: tuple[RungName, ...] = ("model-only", "cached", "wsi", "read-only")


@dataclass(frozen=True)
class BenchPlan:
    settings: Settings
    models: list[str]
    warmup: int
    repeat: int
    note: str | None

    @property
    def policy(self) -> str:
        return self.settings.cache_policy or "warm"

    @property
    def passes(self) -> int:
        rungs = sum(len(rungs_for(model)) for model in self.models)
        return (self.warmup + self.repeat) * rungs + self.repeat


def rungs_for(model: str) -> tuple[RungName, ...]:
    return RUNGS[-1:] if model == "none" else RUNGS


class Bench:
    """`progress` is told of each pass as it begins."""

    def __init__(self, plan: BenchPlan, run: Run, progress: Callable[[str], None]) -> None:
        self._plan, self._run, self._progress = plan, run, progress
        self._path = run.slide_paths[0]
        self._ladders: list[types.Ladder] = []
        self._decode: list[types.DecodeRung] = []
        self._notices: dict[str, None] = {}
        self._labels: dict[str, None] = {}

    def run(self) -> types.BenchResult:
        """What was finished is kept, however it ends. If nothing was, the error is raised."""
        plan, staging = self._plan, None
        ending: dict[str, Any] = {"status": "complete"}
        try:
            with interruptible(), staged([self._path], plan.settings.stage) as (paths, staging):
                self._path = paths[0]
                if plan.policy != "drop":
                    page_cache.warm(self._path)
                for model in plan.models:
                    # Each model has a process of its own, so none inherits another's memory.
                    with closing(Driver(self._run)) as driver:
                        order = TrialRequest(
                            settings=replace(plan.settings, model=model), path=self._path
                        )
                        self._ladders.append(self._climb(driver, order))
                        if model == plan.models[-1]:
                            self._time_decoding(driver, order)
        except (KeyboardInterrupt, InputError, RunError) as error:
            if not self._ladders:
                raise
            stopped = isinstance(error, KeyboardInterrupt)
            ending = {
                "status": "interrupted" if stopped else "failed",
                "message": str(error) or None,
            }
        for each in self._ladders:
            if each.agreement and not each.agreement.agree and ending["status"] == "complete":
                message = f"the embeddings of {each.engine.model} differ between passes"
                ending = {"status": "failed", "message": message}
        return types.BenchResult(
            format=types.FORMAT,
            version=types.VERSION,
            note=plan.note,
            labels=list(self._labels),
            run=self._run,
            warmup=plan.warmup,
            repeat=plan.repeat,
            cache_policy=plan.policy,
            staging=staging,
            ladders=self._ladders,
            decode=self._decode,
            notices=list(self._notices),
            **ending,
        )

    def _climb(self, driver: Driver, order: TrialRequest) -> types.Ladder:
        plan, model = self._plan, order.settings.model
        timed: dict[str, list[tuple[Trial, types.Pass]]] = defaultdict(list)
        checks = []
        took: dict[str, str] = {}
        # The rungs take turns, so that a machine that drifts does so for all of them.
        for turn in range(-plan.warmup, plan.repeat):
            for rung in rungs_for(model):
                name = "warm-up" if turn < 0 else f"pass {turn + 1} of {plan.repeat}"
                self._progress(f"{model}, {rung}, {name}{took.get(rung, '')}")
                saves = rung == "wsi" and turn == plan.repeat - 1
                changes = {"rung": rung, "features": "save" if saves else "check"}
                trial, described = self._pass(driver, msgspec.structs.replace(order, **changes))
                took[rung] = f" (the last took {described.seconds:.1f} s)"
                if trial.result.agree is not None:
                    checks.append(trial.result)
                if turn >= 0:
                    timed[rung].append((trial, described))
        rungs = {
            name: ladder.describe_rung(
                [described for _, described in passes],
                [trial.timeline for trial, _ in passes],
                max((trial.result.peak_gpu_bytes or 0 for trial, _ in passes)) or None,
            )
            for name, passes in timed.items()
        }
        agreement = None
        if checks:
            errors = [check.max_error for check in checks]
            agreement = types.Agreement(
                agree=all(check.agree for check in checks),
                max_error=None if None in errors else max(error or 0.0 for error in errors),
                tolerance=checks[0].tolerance or 0,
                sha256=checks[0].sha256 or "",
            )
        elif model != "none":
            self._notices.setdefault(
                f"{model} does not return (batch, D), so no embeddings are compared"
            )
        step, explanation = ladder.limiting_step(rungs, trial.timeline)
        last, run = trial.timeline.first_lane, trial.timeline.run
        assert last.engine is not None
        slide = msgspec.structs.replace(run.slides[0], path=self._run.slide_paths[0])
        if not self._ladders or last.gpu:
            self._run = msgspec.structs.replace(run, engine=None, slides=[slide])
        self._labels |= dict.fromkeys(notices.labels(last.engine, slide.synthetic))
        told = (event for trial, _ in timed["wsi"] for event in trial.timeline.messages)
        return types.Ladder(
            engine=last.engine,
            tiles=slide.tiles or 0,
            load_seconds=trial.load_seconds,
            rungs=rungs,
            limited_by=step,
            explanation=explanation,
            agreement=agreement,
            slide=slide,
            embeddings=[event.path for event in told if isinstance(event, ev.EmbeddingsSaved)],
        )

    def _pass(self, driver: Driver, order: TrialRequest) -> tuple[Trial, types.Pass]:
        reads, policy = order.rung in ("wsi", "read-only"), self._plan.policy
        drops, before = reads and policy == "drop", None

        def set_cache() -> None:
            nonlocal before
            if drops and (word := page_cache.drop(self._path)):
                self._notices.setdefault(word)
            before = page_cache.residency(self._path)

        order = msgspec.structs.replace(order, fresh=reads and policy != "warm")
        trial = self._perform(driver, order, set_cache)
        resident = before, page_cache.residency(self._path)
        return trial, ladder.describe_pass(trial.timeline, resident, drops)

    def _perform(
        self, driver: Driver, order: TrialRequest, before: Callable[[], object] = bool
    ) -> Trial:
        trial = driver.perform(order, before)
        self._notices |= dict.fromkeys(filter(None, map(notices.describe, trial.timeline.messages)))
        return trial

    def _time_decoding(self, driver: Driver, order: TrialRequest) -> None:
        rates = defaultdict(list)
        for turn in range(self._plan.repeat):
            self._progress(f"decode, pass {turn + 1} of {self._plan.repeat}")
            trial = self._perform(driver, msgspec.structs.replace(order, rung="decode"))
            for device, threads, at_once, rate in trial.result.decoded:
                rates[device, threads, at_once].append(rate)
        slide = self._ladders[-1].slide
        assert slide is not None
        worth = math.prod(slide.block or ()) / slide.read_edge**2
        self._decode = [
            types.DecodeRung(
                device=device,
                threads=threads,
                at_once=at_once,
                samples=[rate * worth for rate in samples],
                tiles_per_second=median(samples) * worth,
                blocks_per_second=median(samples),
            )
            for (device, threads, at_once), samples in rates.items()
        ]

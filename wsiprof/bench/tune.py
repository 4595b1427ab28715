"""`tune`: a climb from the given settings, led by each trial's verdict."""

import re
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, Literal

import numpy as np

from wsiprof.analysis.diagnosis.causes import Cause
from wsiprof.analysis.diagnosis.verdict import Verdict, judge
from wsiprof.analysis.metrics.window import measure
from wsiprof.analysis.thresholds import MAX_BATCH_SIZE, STARVED_WAIT
from wsiprof.bench.driver import Driver
from wsiprof.errors import InputError, RunError
from wsiprof.events.facts import Engine, Slide
from wsiprof.protocol import TrialRequest
from wsiprof.settings import Settings

Lossy = Literal["precision", "gpu-decode", "compile"]

#: Speeds this close are a tie, which the fewer workers win.
TIE = 0.02
_FINALISTS, _SAMPLES = 3, 3
# No luck makes up for being this much slower than the leader.
_HOPELESS = 0.5
_DISTURBANCES = (Cause.CPU_CONTENTION, Cause.MEMORY_PRESSURE, Cause.GPU_SHARED)
_TRIALS_IN_BUDGET = 40
_SECONDS = (0.5, 10.0)
# The start of a trial fills the pipeline, which a long run does once.
_SETTLING = 0.3
_SEARCHED = {
    "reader": str,
    "workers": int,
    "batch_size": int,
    "prefetch": int,
    "supertile": int,
    "openslide_cache": str,
}


@dataclass
class Candidate:
    """`embedding_error` is the largest difference from the best settings that change no result."""

    settings: Settings
    rates: list[float] = field(default_factory=list)
    failure: str | None = None
    engine: Engine | None = None
    slide: Slide | None = None
    verdict: Verdict | None = None
    starved: bool = False
    disturbed: bool = False
    #: The buffers had no room for the batch size that was asked for.
    is_cut: bool = False
    embedding_error: float | None = None

    @property
    def rate(self) -> float:
        return median(self.rates) if self.rates and not self.failure else 0


def pick(candidates: Collection[Candidate]) -> Candidate:
    """Among ties with as few workers, the first, which is nearest to the settings given."""
    top = max(each.rate for each in candidates)
    tied = [each for each in candidates if each.rate >= top * (1 - TIE)]
    return min(tied, key=lambda each: (each.engine is None, each.settings.workers or 0))


def try_once(driver: Driver, path: str, candidate: Candidate, seconds: float) -> None:
    """Adds a rate, and makes the settings say what was in force."""
    settings = replace(candidate.settings, loop=True, duration=seconds)
    settings.check()
    timeline = driver.perform(TrialRequest(settings=settings, path=path, seconds=seconds)).timeline
    lane = timeline.first_lane
    start = lane.steady_start or 0
    settled = start + int(_SETTLING * (lane.accounted_until(lane.now) - start))
    window, engine, slide = measure(lane, settled, lane.now), lane.engine, timeline.run.slides[0]
    assert engine is not None
    candidate.rates.append((window.tiles_per_second or 0) if window else 0)
    candidate.engine, candidate.slide, candidate.verdict = engine, slide, judge(lane, window)
    candidate.starved = not window or (window.shares["loader_wait"] or 0) >= STARVED_WAIT / 2
    candidate.disturbed |= Cause.of(candidate.verdict.cause) in _DISTURBANCES
    batch_size = settings.batch_size
    # A small slide's tile count is no batch size for the slides after it.
    if engine.batch_size and engine.batch_size != slide.tiles:
        candidate.is_cut |= engine.batch_size < (batch_size or 0)
        if not (candidate.is_cut and _buffers_grew(batch_size or 0, engine, slide)):
            batch_size = engine.batch_size
    candidate.settings = replace(candidate.settings, workers=engine.workers, batch_size=batch_size)
    if engine.decode == "gpu":  # Only then does --workers count its threads.
        candidate.settings = replace(candidate.settings, decode="gpu")


def _buffers_grew(asked: int, engine: Engine, slide: Slide) -> bool:
    """They grow to just fit a very large batch of the model's tiles, and would shrink with it."""
    assert engine.tile_size and slide.read_size
    return engine.batch_size == asked * engine.tile_size**2 // slide.read_size**2


class Tuner:
    """The budget begins when the first trial does, since loading a model can take most of one."""

    def __init__(
        self,
        driver: Driver,
        path: str,
        cores: int,
        budget: float,
        tell: Callable[[Candidate], None],
    ) -> None:
        self._driver, self._path, self._cores = driver, path, cores
        self._budget, self._tell = budget, tell
        self._seconds = float(np.clip(budget / _TRIALS_IN_BUDGET, *_SECONDS))
        self._began = self._trial_cost = 0.0
        self._finalists: list[Candidate] = []
        #: A trial changes its candidate's settings to those that came to be in force.
        self._asked: list[Settings] = []
        self.tried: list[Candidate] = []

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began if self._began else 0

    @property
    def best(self) -> Candidate:
        return pick([each for each in self._finalists if each.rate] or self.tried)

    def search(self, settings: Settings, allowed: Collection[Lossy]) -> None:
        first = self._try(Candidate(settings))
        while advised := re.search(r"try --batch-size (\d+)", first.failure or ""):
            first.settings = replace(settings, batch_size=2 * int(advised[1]))
            first = self._try(Candidate(replace(settings, batch_size=int(advised[1]))))
        if first.failure:
            raise RunError(first.failure)
        self._began, self._trial_cost = time.monotonic() - self._seconds, 2 * self._seconds
        share = 0.6 if allowed else 1
        while self._has_time(0.6 * share) and (untried := next(self._untried(), None)):
            self._try(Candidate(untried))
        self._play_off(share)
        if allowed and self.best.rate:
            self._try_lossy(allowed)

    def _has_time(self, share: float) -> bool:
        return self.spent + self._trial_cost <= share * self._budget

    def _try(self, candidate: Candidate) -> Candidate:
        began = time.monotonic()
        self._asked.append(candidate.settings)
        try:
            try_once(self._driver, self._path, candidate, self._seconds)
            self._trial_cost = min(time.monotonic() - began, 0.1 * self._budget)
        except (InputError, RunError) as error:
            if isinstance(error, InputError) and not self.tried:
                raise
            candidate.failure = str(error)
        if not any(candidate is each for each in self.tried):
            self.tried.append(candidate)
        self._tell(candidate)
        return candidate

    def _untried(self) -> Iterator[Settings]:
        seen = [*self._asked, *(each.settings for each in self.tried)]
        short = [c.settings.batch_size or 0 for c in self.tried if "memory" in (c.failure or "")]
        cut = [(c.settings.batch_size or 0) + 1 for c in self.tried if c.is_cut]
        too_large = min([MAX_BATCH_SIZE + 1, *short, *cut])
        fastest = max(self.tried, key=lambda each: (each.rate, each.engine is not None))
        for centre in (self.best, fastest):
            for changes in self._steps_from(centre):
                if changes.get("reader") == "blocks":
                    changes |= {"supertile": 1, "openslide_cache": None}
                elif "supertile" in changes and centre.settings.reader == "blocks":
                    changes["reader"] = "auto"
                settings = replace(centre.settings, **changes)
                if settings not in seen and changes.get("batch_size", 0) < too_large:
                    yield settings

    def _steps_from(self, centre: Candidate) -> Iterator[dict[str, Any]]:
        engine, slide, verdict = centre.engine, centre.slide, centre.verdict
        if not (engine and slide and verdict):
            return
        names = [flag.removeprefix("--").replace("-", "_") for flag in verdict.flags[::2]]
        if names and all(name in _SEARCHED for name in names):
            yield {
                n: _SEARCHED[n](value) for n, value in zip(names, verdict.flags[1::2], strict=True)
            }
        if slide.reader != "blocks":
            yield {"supertile": 8} if slide.blocks_refusal else {"reader": "blocks"}
        workers, batch = engine.workers, engine.batch_size or 1
        most = 4 if engine.decode == "gpu" else self._cores
        least = int(engine.device != "cpu" or not engine.has_model)
        if centre.starved:
            yield from ({"workers": n} for n in (most - 1, most) if n > workers)
        # A batch that outlasts a trial could not be timed, nor cut short.
        if 2 * batch <= min(slide.tiles or 0, centre.rate * self._seconds / 2):
            yield {"batch_size": 2 * batch}
        if not centre.starved and workers > least:
            yield {"workers": max(least, workers // 2)}
        if batch > 1:
            yield {"batch_size": batch // 2}
        if centre.starved and centre.settings.prefetch is not None:
            yield {"prefetch": None}
        elif centre.starved:
            yield {"prefetch": 2 * engine.prefetch}
        if workers > least:
            yield {"workers": max(least, min(most, workers * 3 // 4))}

    def _play_off(self, share: float) -> None:
        """One trial can be lucky, so the leaders are timed again, in turn."""
        leader, fastest = self.best, sorted(self.tried, key=lambda each: -each.rate)
        wanted = [*[leader, *(c for c in fastest if c is not leader)][:_FINALISTS], self.tried[0]]
        self._finalists = [
            each
            for each in self.tried
            if any(each is other for other in wanted) and each.rate > _HOPELESS * leader.rate
        ]
        for each in self._finalists * (_SAMPLES - 1):
            if self._has_time(share) and not each.failure:
                self._try(each)

    def _try_lossy(self, allowed: Collection[Lossy]) -> None:
        """Each is tried once, even past the budget, since it was asked for."""
        base = self.best
        self._finalists = [base]
        assert base.engine is not None
        on_gpu, has_model = base.engine.device != "cpu", base.engine.has_model
        halves = ("fp16", "bf16") if on_gpu else ("bf16",)
        options: dict[Lossy, list[dict[str, Any]]] = {
            "precision": [
                {"precision": p} for p in halves if has_model and p != base.engine.precision
            ],
            "gpu-decode": [{"decode": "gpu", "workers": None, "prefetch": None, "reader": "auto"}]
            if base.engine.decode != "gpu"
            else [],
            "compile": [{"compile": True}] if has_model else [],
        }
        reference = self._embed(base) if has_model else None
        for changes in (each for name in options if name in allowed for each in options[name]):
            leader = self.best
            candidate = Candidate(replace(leader.settings, **changes))
            if candidate.settings == leader.settings:
                continue
            if self._try(candidate).failure:
                continue
            if has_model:
                features, error = self._embed(candidate), np.nan
                if features is not None and reference is not None:
                    error = float(np.abs(features - reference).max())
                if not np.isfinite(error):
                    candidate.failure = "its embeddings are not finite, or could not be compared"
                    continue
                candidate.embedding_error = error
            # A change in the results must buy more than a tie, twice, over an undisturbed rival.
            bar = max(leader.rates) * (1 + TIE)
            if candidate.rate > bar and not leader.disturbed:
                again = self._try(candidate)
                if not again.failure and min(again.rates) > bar:
                    self._finalists = [candidate]

    def _embed(self, candidate: Candidate) -> np.ndarray[Any, Any] | None:
        """One batch of tiles, since only full batches take a compiled model's path."""
        assert candidate.engine is not None
        settings = replace(candidate.settings, max_tiles=candidate.engine.batch_size, loop=False)
        try:
            trial = self._driver.perform(
                TrialRequest(settings=settings, path=self._path, features="return")
            )
        except (InputError, RunError):
            return None
        features = trial.result.features
        return np.frombuffer(features, np.float32) if features else None

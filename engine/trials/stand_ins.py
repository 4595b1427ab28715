"""Parts that take the place of the loop's planner, loader and writer."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from wsiprof.engine.loading.loader import TileBatch
from wsiprof.engine.planning.prepare import PreparedSlide
from wsiprof.engine.planning.replies import Request
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.engine.slides.header import Features, Ints


class Planned:
    """Answers with a slide that is already prepared."""

    def __init__(self, slide: PreparedSlide) -> None:
        self._slide = slide

    def ask(self, request: Request) -> None:
        pass

    def answer(self, timeout: float | None) -> PreparedSlide:
        return self._slide


class HeldBatches:
    """Hands over batches that were read beforehand."""

    wants_plan = False

    def __init__(self, batches: Sequence[TileBatch]) -> None:
        self._batches = deque(batches)

    @property
    def empty(self) -> bool:
        return not self._batches

    def add(self, slide: int, plan: ReadPlan) -> None:
        pass

    def pump(self, timeout: float = 0) -> None:
        pass

    def take(self) -> TileBatch | None:
        return self._batches.popleft() if self._batches else None

    def release(self, batch: TileBatch) -> None:
        pass


class KeptFeatures:
    def __init__(self) -> None:
        self._indices: list[Ints] = []
        self._features: list[Features] = []

    def add(self, model: int, indices: Ints, features: Features) -> None:
        self._indices.append(indices)
        self._features.append(features)

    def finish(self, slide: PreparedSlide) -> None:
        pass

    def in_order(self) -> Features:
        return np.concatenate(self._features)[np.concatenate(self._indices).argsort()]

"""A writer for each of the run's models, and the checks that come before anything is saved."""

from contextlib import ExitStack
from pathlib import Path

import msgspec

from wsiprof.engine.checks.precision import PrecisionChoice
from wsiprof.engine.checks.tool_features import check_features
from wsiprof.engine.execution.model import Model
from wsiprof.engine.outputs.layouts import features_folder
from wsiprof.engine.outputs.writer import EmbeddingWriter
from wsiprof.engine.planning.prepare import PreparedSlide
from wsiprof.engine.slides.header import Features, Ints
from wsiprof.errors import InputError
from wsiprof.events import Emit, RunClock
from wsiprof.events.facts import Engine
from wsiprof.per_model import per_model
from wsiprof.protocol import RunRequest


class Saving:
    """Raises `InputError` for a folder of unlike embeddings, and `RunError` if a check fails.

    Nothing is written until `settle`. A run that saves nothing has only the checks.
    """

    def __init__(
        self,
        stack: ExitStack,
        given: RunRequest,
        model: Model,
        engine: Engine,
        clock: RunClock,
        emit: Emit,
    ) -> None:
        models = list(zip(per_model(given.settings), model.networks, strict=False))
        self._choices = [PrecisionChoice(*each, clock, emit) for each in models]
        self._writers: list[EmbeddingWriter] = []
        self._waiting: list[PreparedSlide] | None = []
        to_check = [[f for f in given.to_check if f.model == n] for n in range(len(models))]
        for choice, files in zip(self._choices, to_check, strict=True):
            for folder in dict.fromkeys(Path(file.path).parent for file in files):
                check_features(choice, [f for f in files if Path(f.path).parent == folder], emit)
        ids = [slide.id for slide in (*given.slides, *given.others)]
        for number, (settings, network) in enumerate(models if given.settings.embeddings else ()):
            home, transform = Path(settings.embeddings or ""), network.encoder.transform
            own = msgspec.structs.replace(
                engine,
                model=settings.model,
                precision=None if self._choices[number].is_open else network.precision,
                weights=network.encoder.weights,
                transform=transform,
                tile_size=transform.size,
            )
            found = given.resume.examples if given.resume else []
            examples = [path for path in found if Path(path).is_relative_to(home)]
            beside = features_folder(settings).resolve()
            checked = any(Path(file.path).parent.resolve() == beside for file in to_check[number])
            width = network.feature_width()
            writer = EmbeddingWriter(
                settings, own, width, clock, emit, ids, examples, number, checked
            )
            self._writers.append(stack.enter_context(writer))

    def settle(self, first: PreparedSlide | None) -> None:
        """Fix each model's precision, by its folder or by the tiles of the `first` slide."""
        sample = first.sample if first else None
        for choice, writer in zip(self._choices, self._writers, strict=False):
            for is_last in (False, True):
                cosine = choice.choose(
                    sample, writer.recorded_precisions() if choice.is_open else set()
                )
                try:
                    writer.settle(choice.network.precision, cosine)
                    break
                except InputError:  # Another task may just have chosen otherwise.
                    if is_last or not choice.is_open:
                        raise
            choice.report()
        waiting, self._waiting = self._waiting, None
        for slide in waiting or ():
            self.finish(slide)

    def add(self, model: int, indices: Ints, features: Features) -> None:
        self._writers[model].add(indices, features)

    def finish(self, slide: PreparedSlide) -> None:
        if self._waiting is not None:
            self._waiting.append(slide)
            return
        for number, writer in enumerate(self._writers):
            if number not in slide.finished:
                writer.finish(slide)

"""The recorder's part in a launch of several tasks: holding its claims, and settling them."""

from contextlib import ExitStack
from pathlib import Path

from wsiprof import events as ev
from wsiprof.errors import InputError, RunError, first_line
from wsiprof.inputs.slide_claims import Claims
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.record.workset import Workset


class LaunchMember:
    """Does nothing in a run that has no claims. Embeddings must be saved to finish a slide."""

    def __init__(self, workset: Workset) -> None:
        self._claims, self._settings = workset.claims, workset.settings
        self._saves = workset.settings.embeddings is not None
        self._slides = dict(enumerate(workset.slides))
        self._own = len(workset.slides)
        self._last_batch: dict[int, int] = {}
        stack = ExitStack()
        self.close = stack.close
        if (claims := self._claims) is None:
            return
        try:
            stack.enter_context(claims.taking_part())
        except OSError as error:
            raise RunError(
                f"cannot write claims in {claims.folder}: {first_line(error)}; make room, or give"
                " each task a fixed --share"
            ) from None
        # Or the task whose model loads first would take them all.
        for slide in workset.slides[: max(1, len(workset.devices))]:
            try:
                claims.take(slide)
            except InputError:
                if not workset.share:  # Or else the slide fails when its turn comes.
                    stack.close()
                    raise

    def observe(self, event: ev.Event) -> None:
        if self._claims is None:
            return
        match event:
            case ev.SlideTaken():
                self._slides[event.slide] = SlideEntry(event.path, event.id)
            case ev.SlideFailed():
                self._claims.fail(self._slides[event.slide])
            case ev.EmbeddingsSaved() | ev.SlideSkipped(to_peer=False):
                saved = event if isinstance(event, ev.EmbeddingsSaved) else None
                self._settle(self._claims, self._slides[event.slide], saved)
            case ev.SlideOpened() if not self._saves:
                self._last_batch[event.slide] = (event.facts.batches or 0) - 1
                if not event.facts.batches:
                    self._claims.finish(self._slides[event.slide])
            case ev.Batch() if self._last_batch.get(event.slide) == event.index:
                self._claims.finish(self._slides[event.slide])

    def _settle(self, claims: Claims, slide: SlideEntry, saved: ev.EmbeddingsSaved | None) -> None:
        """Each model saves a file of its own, and the last of them finishes the slide."""
        from wsiprof.engine.outputs.layouts import folders_of, layout_for

        layout = layout_for(self._settings)
        whole = [layout.path(folder, slide.id) for folder in folders_of(self._settings)]
        if all(map(Path.exists, whole)):
            claims.finish(slide, whole[0].absolute())
        elif not (saved and whole[saved.model].exists()):  # Its file is partial.
            claims.fail(slide)

    def closing_notices(self, now: int) -> list[ev.Event]:
        claims = self._claims
        if claims is None or len(self._slides) == self._own or claims.has_seen_a_peer():
            return []
        message = (
            f"no other task of this launch left a claim in {claims.home}, so this one went on to"
            " their slides. That is as it should be while they wait in a queue. But if the tasks"
            " have the same slides and a folder each, the work is"
            f" repeated: give this one --share {claims.rank}/{claims.ranks}, and so on"
        )
        return [ev.Notice(t=now, message=message)]

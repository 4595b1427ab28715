"""A session file, opened. Reports, the TUI and users' scripts all come in through here."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from wsiprof.analysis.metrics.stages import stage_sketches
from wsiprof.analysis.report.ranks import RankResult, merge_ranks
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.report.summary_types import Summary
from wsiprof.analysis.rollup.packing import as_events
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.errors import InputError
from wsiprof.events import Event, PackedRows, codec
from wsiprof.events.facts import Run, Share
from wsiprof.sessions.follower import Follower, valid_cache
from wsiprof.store.format import common_path, rank_paths
from wsiprof.store.reader import SessionReader


class Session:
    """A recorded run: finished, still running or killed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        reader = SessionReader(path)
        self._head, self._cache = reader.head, valid_cache(reader)
        self.share: Share | None = reader.head.run.share
        self.started_at = reader.head.run.started_at
        self.parts = [self]

    @cached_property
    def _timeline(self) -> Timeline:
        return Follower(self.path).catch_up()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `wsiprof report --json` prints."""
        return self._cache or _plain(self.typed_summary)

    @cached_property
    def run(self) -> dict[str, Any]:
        """The settings, machine, model, slides and fingerprints."""
        return _plain(self.typed_run)

    def events(self) -> Iterator[Event]:
        """The raw readings, as the classes in `wsiprof.events`.

        Those from before a long run's last roll-up come kind by kind, and may be merged.
        """
        for event in SessionReader(self.path).read_all():
            if isinstance(event, PackedRows):
                with suppress(ValueError):
                    yield from as_events(event)
            else:
                yield event

    def as_rank(self) -> RankResult:
        try:
            started_s = datetime.fromisoformat(self.started_at).timestamp()
        except ValueError:
            raise InputError(f"{self.path} has a damaged start time") from None
        share, stages = self._head.run.share, self._head.stages if self._cache else None
        assert share is not None
        return RankResult(
            share=share,
            run=self.typed_run,
            started_s=started_s,
            summary=self.typed_summary,
            stages=stages or stage_sketches(self._timeline.running_lanes),
        )

    @cached_property
    def typed_summary(self) -> Summary:
        if not self._cache:
            return summarise(self._timeline)
        try:
            return msgspec.convert(self._cache, Summary)
        except msgspec.ValidationError as error:
            raise InputError(f"{self.path} has a damaged summary: {error}") from None

    @property
    def typed_run(self) -> Run:
        return self._head.run if self._cache else self._timeline.run


class RankGroup(Session):
    """The sessions of one job's ranks, as one. `run` is the first's, with all their slides."""

    def __init__(self, ranks: list[Session]) -> None:
        self.path = common_path(ranks[0].path)
        by_rank = {rank.share.rank: rank for rank in ranks if rank.share}
        self.parts = [by_rank[number] for number in sorted(by_rank)]
        self.share, self._cache = None, None
        self.started_at = min(rank.started_at for rank in self.parts)

    @cached_property
    def typed_summary(self) -> Summary:
        return merge_ranks([rank.as_rank() for rank in self.parts])

    @property
    def typed_run(self) -> Run:
        runs = [rank.typed_run for rank in self.parts]
        return msgspec.structs.replace(
            next((run for run in runs if run.engine), runs[0]),
            slide_paths=[path for run in runs for path in run.slide_paths],
            slides=[slide for run in runs for slide in run.slides],
            listed=[slide for run in runs for slide in run.listed],
        )

    def events(self) -> Iterator[Event]:
        """Rank after rank, each on its own clock."""
        return (event for rank in self.parts for event in rank.events())


def load(path: str | os.PathLike[str]) -> Session:
    """Open a session, or those of all the ranks that were given this --out.

    Raises `InputError` if the file is not one.
    """
    if os.path.lexists(path) or not (paths := rank_paths(Path(path))):
        return Session(path)
    jobs = _by_job([Session(each) for each in paths])
    # A smaller job that was given the same name replaces only some of an earlier one's files.
    ranks = max(jobs, key=lambda ranks: max(rank.started_at for rank in ranks))
    return RankGroup(ranks) if ranks[0].share else ranks[0]


def merge_jobs(sessions: Sequence[Session]) -> list[Session]:
    """The ranks of each job as one, in the place of the first of them."""
    return [
        group[0] if len(group) == 1 else RankGroup([rank for part in group for rank in part.parts])
        for group in _by_job(sessions)
    ]


def _by_job(sessions: Sequence[Session]) -> list[list[Session]]:
    """A rank that was run again has another job number, so only the cohort and its division count.

    The tasks of one launch belong together even if each was given other slides. Where that puts
    one rank in a job twice, the files' names must agree too.
    """
    groups: dict[object, list[Session]] = defaultdict(list)
    shares = [[part.share for part in session.parts if part.share] for session in sessions]
    cohorts: dict[str, str] = {}

    def job_of(share: Share) -> tuple[str, int]:
        own = share.cohort_sha256
        return cohorts.setdefault(share.launch, own) if share.launch else own, share.count

    seen = Counter((job_of(share), share.rank) for each in shares for share in each)
    repeated = {job for (job, _), count in seen.items() if count > 1}
    for position, (session, each) in enumerate(zip(sessions, shares, strict=True)):
        job = job_of(each[0]) if each else position
        groups[job, job in repeated and common_path(session.path)].append(session)
    return list(groups.values())


def _plain(value: object) -> dict[str, Any]:
    return msgspec.json.decode(codec.to_json(value), type=dict[str, Any])

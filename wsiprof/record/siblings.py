"""Torchrun stops every rank when one exits with an error, so a rank that failed must wait."""

import os
import time
from datetime import datetime
from pathlib import Path

from wsiprof.errors import InputError
from wsiprof.events.facts import Run
from wsiprof.record.shares import TORCHRUN
from wsiprof.store.format import common_path, rank_path
from wsiprof.store.reader import SessionReader

# Ranks start within this long of each other.
_START_SECONDS = 20


def outlast_siblings(run: Run, out: Path) -> None:
    if run.share is None or TORCHRUN not in run.share.launcher:
        return
    size = int(os.environ["WORLD_SIZE"])
    first = run.share.rank // size * size
    ranks = set(range(first, first + size)) - {run.share.rank}
    others = [rank_path(common_path(out), rank) for rank in ranks]
    began = datetime.fromisoformat(run.started_at).timestamp()
    while others := [path for path in others if _may_be_working(path, began)]:
        time.sleep(0.5)


def _may_be_working(path: Path, began: float) -> bool:
    """A session that is missing, or was finished before this launch, may be yet to begin."""
    try:
        reader = SessionReader(path)
        reader.read()
        if reader.recording or path.stat().st_mtime > began:
            return reader.recording
    except (InputError, OSError):
        pass
    return time.time() < began + _START_SECONDS

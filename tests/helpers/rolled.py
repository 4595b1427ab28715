"""A scripted run, recorded under a budget so small that it is rolled up."""

from contextlib import closing

from wsiprof.analysis.rollup.rollup import Budget
from wsiprof.record.writer import SessionWriter
from wsiprof.store.journal import Journal

SMALL = Budget(first=1000, every=500, recent=200, stalls=200, merged=100)
MEDIUM = Budget(first=3000, every=1500, recent=300, stalls=1200, merged=300)


def rolled_up(script, path, budget=SMALL, after_saving=lambda writer: None):
    with closing(Journal(path, script.run, force=False)) as journal:
        writer = SessionWriter(journal, script.run, budget)
        for number, event in enumerate(script.events, start=1):
            writer.add(event)
            if number % 100 == 0 or number == len(script.events):
                for notice in writer.save():
                    writer.add(notice)
                after_saving(writer)
        writer.finish()
    return path

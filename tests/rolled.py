"""A scripted run, recorded under a budget so small that it is rolled up."""

from contextlib import closing

from wsiprof.analysis.rollup import Budget
from wsiprof.run.book import Book
from wsiprof.store.journal import Journal

SMALL = Budget(first=1000, every=500, recent=200, stalls=200, merged=100)


def rolled_up(script, path):
    with closing(Journal(path, script.run, force=False)) as journal:
        book = Book(journal, script.run, SMALL)
        for event in script.events:
            book.add(event)
            for notice in book.save():
                book.add(notice)
        book.finish()
    return path

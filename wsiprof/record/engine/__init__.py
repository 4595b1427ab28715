"""wsiprof's own engine, as a source of events."""

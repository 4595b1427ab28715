"""`wsiprof attach`: a job that is already running, as a source of events."""

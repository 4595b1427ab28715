"""The folder that `wsiprof run` puts on its command's PYTHONPATH."""

"""`wsiprof.read_tiles`: the engine's reader, for other people's loops."""

"""`wsiprof run`: starting somebody's command, and turning its hooks' messages into a session."""

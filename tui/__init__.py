"""The terminal UI: a viewer of one session, live or finished."""

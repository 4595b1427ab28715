"""`wsiprof run --apply`: the hooks that change a job. They are loaded only if it was given."""

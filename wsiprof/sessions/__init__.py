"""A session, opened: finished, or followed while it is recorded."""

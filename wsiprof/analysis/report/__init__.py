"""A run as users see it: the summary of all of it, and the snapshot of one moment."""

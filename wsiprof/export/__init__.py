"""A session, for other viewers."""

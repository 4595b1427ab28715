"""Keeping a long run's session small."""

"""Readings of the machine. A probe that fails gives None and a reason, and never ends a run."""

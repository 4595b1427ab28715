"""Checks of the features themselves, on a few real tiles, before anything is saved."""

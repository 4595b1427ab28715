"""Pathology encoders, as data."""

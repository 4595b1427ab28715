"""Tissue that another tool chose."""

"""Tiles and tissue that another tool chose."""

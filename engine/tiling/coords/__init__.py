"""Tiles that another tool chose."""

"""Rates, shares and statistics over any span of a timeline."""

"""Preparing each slide ahead of the loop, in a process of its own."""

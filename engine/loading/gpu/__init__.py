"""Blocks become tiles on the GPU, and only their coded bytes cross the bus."""

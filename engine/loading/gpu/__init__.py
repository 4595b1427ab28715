"""`--decode gpu`: JPEG blocks become tiles on the GPU, and no pixel crosses the bus."""

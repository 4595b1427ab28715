"""Running a model on batches of tiles, on the CPU or a GPU, and timing that."""

"""Embeddings on disk: what a file says of itself, which may share a folder, and resuming."""

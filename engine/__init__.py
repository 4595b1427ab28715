"""The inference engine: slides in, embeddings and events out. It runs in its own process."""

"""The measuring code that the engine uses too."""

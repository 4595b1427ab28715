"""Finding tissue in an overview. `docs/tissue.md` describes the method and its limits."""

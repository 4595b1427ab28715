"""Hamamatsu's NDPI: each level is one huge JPEG, which restart markers cut into intervals."""

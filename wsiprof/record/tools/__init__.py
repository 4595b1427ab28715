"""Recognising CLAM and TRIDENT, so that a verdict can offer the engine in their place."""

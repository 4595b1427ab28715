"""Sessions on disk: a journal while recording, then one JSON document at the same path."""

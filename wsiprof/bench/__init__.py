"""`bench` and `tune`: many short recordings of one engine, kept in memory."""

"""The operating system: processes, their limits, and files that are safe to share."""

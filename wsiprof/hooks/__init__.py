"""Code that runs inside the profiled process, which may be somebody else's.

It needs only the standard library of Python 3.9, and imports nothing from the rest of wsiprof.
"""

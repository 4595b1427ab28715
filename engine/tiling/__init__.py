"""Which tiles of a slide are read: from its tissue, a mask or another tool's coordinates."""

"""One run: its phases, its set-up and the inference loop."""

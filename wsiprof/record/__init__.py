"""Recording a run: starting the engine, sampling beside it, and writing the session."""

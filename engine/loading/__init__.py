"""Moving pixels from the readers to the model: the workers, their buffers and the loader."""

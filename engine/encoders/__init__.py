"""Building the model that the user named, from timm, transformers, a file or a factory."""

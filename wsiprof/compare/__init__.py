"""Sessions and bench results, side by side."""

"""TIFF slides, as tifffile parses them: their pages, their levels and their blocks."""

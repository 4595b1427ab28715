"""DICOM slides: a file for each level, in which a frame is a block."""

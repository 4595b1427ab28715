"""Baseline JPEG (ITU-T T.81) on a GPU, many blocks at once, to the very pixels of libjpeg-turbo.

NVIDIA's nvJPEG is not used, since it passes some damaged blocks that the CPU's decoder refuses.
"""

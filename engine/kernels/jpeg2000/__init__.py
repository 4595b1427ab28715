"""JPEG 2000 (ITU-T T.800) on a GPU, for many blocks at once. Sections of that standard are cited.

A block has only some 75 code-blocks, each of which must be decoded bit by bit. So every stage takes
hundreds of blocks in a launch: `packets.cu`, `bitplanes.cu`, `wavelet.cu` and then `colour.cu`.
"""

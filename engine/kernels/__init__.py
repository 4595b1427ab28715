"""CUDA kernels, built as they are needed by the NVRTC that comes with torch."""

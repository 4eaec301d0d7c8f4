"""Tiled OpenCL C 1.2, for any GPU."""

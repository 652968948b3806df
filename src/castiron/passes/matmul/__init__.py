"""Decides how each matmul or convolution on a GPU is computed. `select.py` is the pass."""

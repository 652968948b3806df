"""Grouped matmuls along a ragged dimension, on a GPU."""

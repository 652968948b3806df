"""Kernels for a Grouped product."""

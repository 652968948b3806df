"""Kernels for scans, sorts, searches and segments."""

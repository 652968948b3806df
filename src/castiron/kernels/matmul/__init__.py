"""Kernels for Contract nodes: matrix products and convolutions."""

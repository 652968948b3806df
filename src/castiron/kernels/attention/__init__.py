"""Kernels for Attention nodes. They take the keys a block at a time, and keep a running softmax."""

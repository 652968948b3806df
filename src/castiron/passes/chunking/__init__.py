"""Computes a large matmul and the work along its rows in chunks, as for an output head and its cross-entropy."""

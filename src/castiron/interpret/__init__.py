"""Runs each IR on CPU tensors, slowly and strictly, so that any stage can be checked against the one before."""

"""Serving models: CUDA graphs for the pieces of a program, and code for chosen sizes."""

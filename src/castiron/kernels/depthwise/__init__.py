"""Depthwise convolutions on a GPU, and their gradients."""

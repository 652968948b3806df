"""Kernel -> machine code: one folder for each kind of machine."""

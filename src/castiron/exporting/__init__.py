"""Ahead-of-time export: writes a model as a small C library, and loads one from Python."""

"""A model as a small C library: writing one, and running one from Python."""

"""Keeps what was compiled, for later processes and other machines."""

"""Lowerings, a family of operators to a file. The registry imports every module here."""

"""The C runtime that runs a Program, the tables that it reads, and its binding to PyTorch."""

"""Moves what surrounds a grouped matmul into its kernel."""

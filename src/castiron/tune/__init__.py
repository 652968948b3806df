"""Chooses among the ways to compute a node: by a cost model, or by timing them."""

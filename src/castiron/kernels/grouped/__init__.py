"""Grouped matmul, for mixtures of experts: the matmul's tile program, with rows gathered by their group."""

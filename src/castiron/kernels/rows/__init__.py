"""Pointwise, reduction, scan and scatter kernels: every fused group without a template."""

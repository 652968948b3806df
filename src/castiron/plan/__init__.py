"""Groups and kernels -> Program: what happens in place, and where everything lives."""

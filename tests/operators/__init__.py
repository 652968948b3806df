"""PyTorch's own operator samples (OpInfo), run through castiron. `python -m tests.operators --help` says how."""

"""PyTorch's own operator samples (OpInfo), run through castiron. `python -m tools.operators --help` says how."""

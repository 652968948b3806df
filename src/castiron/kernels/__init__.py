"""Group -> Kernel."""

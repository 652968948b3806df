"""Binary searches, and reductions over segments of any length."""

"""The CPU back end: Kernel IR to C, and C to shared libraries."""

"""A program fuzzer. `python -m tools.fuzz --help` describes long runs, and tests/tools has a short one."""

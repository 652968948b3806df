"""A program fuzzer. `python -m tests.fuzz --help` describes long runs, and test_fuzz.py is a short one."""

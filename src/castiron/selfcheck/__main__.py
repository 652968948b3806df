"""Runs every reproducer, and prints a line for each that fails."""

import sys
import warnings

from castiron.selfcheck.checks import REPRODUCERS


def main() -> int:
    import castiron.selfcheck.compiling
    import castiron.selfcheck.exporting  # noqa: F401

    warnings.simplefilter("ignore")
    failed = False
    for workaround, reproducer in REPRODUCERS.items():
        try:
            reproducer()
        except Exception as error:
            failed = True
            print(f"{workaround.name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
    return failed


sys.exit(main())

"""The `castiron` command. It exits with 0 on success, 1 if a check fails, and 2 on bad input."""

import contextlib
import json
import pkgutil
import sys
from collections.abc import Sequence

from castiron.cli.arguments import parse
from castiron.errors import CastironError, InternalError


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return " ".join(str(error).split())


def _show(text: str) -> None:
    """A file's name may be in no encoding, and a tensor's may not be in the terminal's."""
    encoding = sys.stdout.encoding or "utf-8"
    with contextlib.suppress(BrokenPipeError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints would spoil the JSON
            outcome = pkgutil.resolve_name(f"castiron.cli.{arguments.handler}")(arguments)
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # torch.compile wraps a backend's errors
        if not isinstance(cause, CastironError | OSError) or isinstance(cause, InternalError):
            raise  # a report of it needs the traceback
        print(f"castiron: {_one_line(cause)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    _show(json.dumps({"ok": outcome.ok, **outcome.facts}, indent=1) if arguments.json else outcome.text)
    return 0 if outcome.ok else 1

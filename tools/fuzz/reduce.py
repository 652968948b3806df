"""Makes a failing Case as small as it will go."""

import re
import time
from dataclasses import replace

from .case import Case, names_in, namespace
from .stages import check


def reduce(case, fault, device="cpu", seconds=60):
    """The smallest case found that has a fault of the same kind, and that fault."""
    deadline, tried = time.process_time() + seconds, {case}
    while True:
        for smaller in _smaller(case):
            if time.process_time() > deadline:
                return case, fault
            if smaller not in tried:
                tried.add(smaller)
                if (found := check(smaller, [fault.stage], device)) and found.kind == fault.kind:
                    case, fault = smaller, found
                    break
        else:
            return case, fault


def _defined(line):
    return match[1] if (match := re.match(r"([xv]\d+) = ", line)) else None


def _pruned(case, lines):
    """Without the lines that nothing needs."""
    needed, kept = set(), []
    for line in reversed(lines):
        if _defined(line) is None or _defined(line) in needed:
            needed.update(names_in(line))
            kept.append(line)
    return replace(case, text="\n".join(reversed(kept)))


def _smaller(case):
    *lines, last = case.lines
    start = len(case.setup)
    if len(case.sizes) > 1:
        yield from (replace(case, sizes=(sizes,)) for sizes in case.sizes)
    yield replace(case, gradients=False)
    pure = [line for line in lines if _defined(line)]
    if len(names_in(last)) > 1 or len(pure) < len(lines):
        yield from (_pruned(case, [*pure, f"return [{name}]"]) for name in names_in(last))
    for end in range(start + 1, len(lines) + 1):
        if end < len(lines) or len(names_in(last)) > 1:
            yield _pruned(case, [*lines[:end], f"return [{names_in(lines[end - 1])[0]}]"])
    for name in names_in(last) if len(names_in(last)) > 1 else ():
        yield _pruned(case, [*lines, f"return [{', '.join(other for other in names_in(last) if other != name)}]"])
    for n in reversed(range(start, len(lines))):
        before, name, after = lines[:n], _defined(lines[n]), [*lines[n + 1 :], last]
        if name is None:
            yield _pruned(case, before + after)
            continue
        fresh = f"x{100 + int(name[1:])}"
        for other, setup in [
            (fresh, _input_like(case, before + [lines[n]], fresh)),
            (names_in(lines[n] + " x0")[1], []),
        ]:
            yield _pruned(case, setup + before + [re.sub(rf"\b{name}\b", other, line) for line in after])
    for plain in (r", odd=True", r", layout='\w+'"):
        yield replace(case, text=re.sub(plain, "", case.text))
    for small in (3, 9, 33):
        for n in range(3):
            yield replace(case, sizes=tuple((*x[:n], min(x[n], small), *x[n + 1 :]) for x in case.sizes))


def _input_like(case: Case, lines, name):
    """The line that makes an input like the value that the last of these lines defines."""
    scopes = [namespace(sizes) for sizes in case.sizes]
    for scope in scopes:
        exec("\n".join(lines), scope)
    values = [scope[_defined(lines[-1])] for scope in scopes]
    known = dict(zip(zip(*case.sizes, strict=True), "abc", strict=True))
    shape = [known.get(column, str(column[0])) for column in zip(*(x.shape for x in values), strict=False)]
    return [f"{name} = data([{', '.join(shape)}], {str(values[0].dtype).removeprefix('torch.')!r}, 0)"]

"""Valid PTX that some assemblers turn into wrong code, and what to write instead.

It is rewritten for every assembler: it costs an instruction at most, and the driver's own may get an export's PTX.
"""

import re

_PACKED_SUM = re.compile(r"\b(add|sub)\.([su]16)x2\s+(\S+), (\S+), (\S+);")
_NEGATION = re.compile(r"\bneg\.s32\s+(\S+), (\S+);")
_EXTREME = re.compile(r"\b(?:min|max)\.s32\b")


def _by_halves(found: re.Match[str]) -> str:
    operation, kind, result, left, right = found.groups()
    return (
        "{ .reg .b32 whole; .reg .b16 left0, left1, right0, right1; "
        f"mov.b32 whole, {left}; mov.b32 {{left0, left1}}, whole; "
        f"mov.b32 whole, {right}; mov.b32 {{right0, right1}}, whole; "
        f"{operation}.{kind} left0, left0, right0; {operation}.{kind} left1, left1, right1; "
        f"mov.b32 {result}, {{left0, left1}}; }}"
    )


def with_workarounds(ptx: str) -> str:
    # LLVM packs the arithmetic of small indices. If only half is used, ptxas 12.8 and 12.9 add 0 for a constant.
    ptx = _PACKED_SUM.sub(_by_halves, ptx)
    if _EXTREME.search(ptx):  # ptxas 12.9 makes one instruction of max(max(a, -b), c), and drops the sign
        ptx = _NEGATION.sub(r"add.s32 \1, \2, -1; not.b32 \1, \1;", ptx)
    return ptx

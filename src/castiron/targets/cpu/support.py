"""Pastes in the support code that a piece of C uses, and no more: parsing a whole library would double compile time.

The headers in include/ hold templates, one to a paragraph. `max_f32x8` comes from the first that exists of `max_f32xN`,
`max_FxN` (for floats) and `max_TxN`; for a scalar, one that ends in `x1` comes before each. In a template:

    T, N         the element type, and the number of lanes; with one lane, TxN is a plain scalar
    RxN          the register that holds TxN: anything narrower than 32 bits is widened
    MxN, UxN     signed and unsigned integers of that register's size; a mask is all ones or all zeros in each lane
    TxH          half as many lanes
    SIZE, BYTES  the bytes of T, and of RxN
    EACH(x)      x for every lane i, with commas between
    MASK(x)      a comparison as a mask
    LIBM(f)      the C library's f for T
    {p}, {x}     in x86 assembly: "ps" or "pd", and "sxb", "zxw" and so on for a narrow T
"""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

_NAME = re.compile(r"\b(?:(\w+)_)?([fiu](?:8|16|32|64))x(\d+)\b")
_DEFINES = re.compile(r"^(?:INLINE|OUTLINE) .*?(\w+)\(|^typedef \w+ (\w+)", re.MULTILINE)
_FORM = re.compile(r"\b(EACH|MASK|LIBM)\(")
_COMMENT = re.compile(r"^ *//.*\n", re.MULTILINE)


def _read(name: str) -> str:
    return (files(__package__) / "include" / name).read_text()


@cache
def _templates() -> dict[str, str]:
    headers = "\n".join(map(_read, ("vector.h", "memory.h", "convert.h", "elementary.h", "tiles.h")))
    paragraphs = (_COMMENT.sub("", paragraph.strip() + "\n") for paragraph in headers.split("\n\n"))
    return {found[1] or found[2]: text for text in paragraphs if (found := _DEFINES.search(text))}


def _expand(text: str, element: str, lanes: int) -> str:
    while found := _FORM.search(text):
        end, depth = found.end(), 1
        while depth:
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            end += 1
        inner = text[found.end() : end - 1]
        if found[1] == "EACH":
            inner = ", ".join(re.sub(r"\bi\b", str(lane), inner) for lane in range(lanes))
        elif found[1] == "MASK":
            inner = f"-({inner})" if lanes == 1 else f"({inner})"
        else:
            inner = f"__builtin_{inner}{'f' * (element == 'f32')}"
        text = text[: found.start()] + inner + text[end:]
    return text


def _mentions(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(found[0] for found in _NAME.finditer(text)))


@cache
def _instance(name: str) -> tuple[str, tuple[str, ...]]:
    """The definition of a function or a type, and the names that it uses."""
    found = _NAME.fullmatch(name)
    assert found
    prefix, element, lanes = f"{found[1]}_" if found[1] else "", found[2], int(found[3])
    kinds = (element, "F", "T") if element[0] == "f" else (element, "T")
    candidates = (f"{prefix}{kind}x{count}" for kind in kinds for count in (("1", "N") if lanes == 1 else "N"))
    text = _templates()[next(filter(_templates().__contains__, candidates), name)]
    size = int(element[1:]) // 8
    bits = max(8 * size, 32)
    types = {"T": element, "F": element, "R": element if size >= 4 else "i32", "M": f"i{bits}", "U": f"u{bits}"}
    counts = {"N": lanes, "H": max(lanes // 2, 1), "1": 1}
    words = {"T": element, "N": lanes, "SIZE": size, "BYTES": bits // 8 * lanes}
    text = re.sub(r"([TFRMU]|[fiu]\d+)x([NH1])\b", lambda m: f"{types.get(m[1], m[1])}x{counts[m[2]]}", text)
    text = re.sub(r"\b(T|N|SIZE|BYTES)\b", lambda m: str(words[m[1]]), text)
    text = text.replace("{p}", "pd" if size == 8 else "ps")
    text = text.replace("{x}", ("sx" if element[0] == "i" else "zx") + ("b" if size == 1 else "w"))
    text = _expand(text, element, lanes)
    return text, tuple(other for other in _mentions(text) if other != name)


def with_support(functions: Iterable[str]) -> str:
    """A whole translation unit: the functions, after all that they need."""
    code = "\n".join(functions)
    pieces: dict[str, str] = {}

    def need(name: str) -> None:
        if name not in pieces:
            text, others = _instance(name)
            for other in others:
                need(other)
            pieces[name] = text

    for name in _mentions(re.sub(r"(?m)^void \w+", "", code)):  # a kernel's own name may look like a template's
        need(name)
    return "".join([_prelude(), *pieces.values(), "\n", code])


@cache
def _prelude() -> str:
    return _read("prelude.h")

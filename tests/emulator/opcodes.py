"""The name of a PTX instruction -> the numbers that machine.h gives its operation and modifiers."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

_HEADER = re.sub(r"/\*.*?\*/", "", Path(__file__).with_name("machine.h").read_text())
OPERATIONS, TYPES, ROUNDINGS, MODES, FLAGS, SPECIALS = (
    {name.lower(): number for number, name in enumerate(re.findall(r"\w+", names))}
    for names in re.findall(r"enum \w+ \{(.*?)\}", _HEADER, re.DOTALL)
)
TYPES |= {f"b{bits}": TYPES[f"u{bits}"] for bits in (8, 16, 32, 64)}

# By the first of these that a name starts with. Other names are those of machine.h.
_PREFIXES = {
    **dict.fromkeys(("cp.async.commit", "cp.async.wait", "cp.async.bulk.commit", "cp.async.bulk.wait"), "nothing"),
    **dict.fromkeys(("cp.async.bulk.prefetch", "griddepcontrol", "createpolicy", "fence", "mbarrier.inval"), "nothing"),
    "cp.async.bulk.tensor.2d.shared": "read_box",
    "cp.async.bulk.tensor.2d.global": "write_box",
    "cp.async.c": "copy",
    "tensormap.replace": "set_map",
    "tensormap.cp_fenceproxy": "copy_map",
    "mbarrier.init": "init",
    "mbarrier.arrive.expect_tx": "arrive",
    "mbarrier.try_wait.parity": "try_wait",
    "wgmma.mma_async": "wgmma",
    **dict.fromkeys(("wgmma", "bar.warp"), "join"),
    **dict.fromkeys(("bar.sync", "barrier.sync"), "barrier"),
    **{"cvta": "mov", "fma": "mad", "red.": "atom", "addc": "add", "subc": "sub", "madc": "mad"},
}
_SYNONYMS = {"NaN": ["keeps_nan"], "nan": ["num", "unordered"], "shared::cta": ["shared"]}
_SYNONYMS |= {f"{name}u": [name, "unordered"] for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SYNONYMS |= {f"{name}i": [name, "to_whole"] for name in ROUNDINGS}
# Modifiers that change nothing where every access is done at once. Any other that is unknown is an error.
_IGNORED = re.compile(
    r"global|param|const|to|nc|c[sga]|L[12]::.*|relaxed|gpu|noftz|sync|aligned|uni|row|col|full|abs|clamp|[vx]\d|m\d+n\d+(k\d+)?"
    r"|tile|b1024|(interleave_layout|fill_mode)"
)


class Opcode(NamedTuple):
    operation: str
    type: int
    source: int
    mode: int
    rounding: int
    flags: int


@functools.cache
def opcode(name):
    prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), None)
    head, *words = name.split(".")
    operation = _PREFIXES[prefix] if prefix else head
    if operation not in OPERATIONS:
        raise NotImplementedError(f"the emulator lacks {name}")
    words = words if head == operation or "." not in prefix.rstrip(".") else words[2:] if operation == "set_map" else []
    words = words[1:] if head == "wgmma" else words
    words = name.split(".")[2:] if operation == "wgmma" else [] if operation in ("nothing", "join") else words
    words = [each for word in words for each in _SYNONYMS.get(word, [word])]
    words += ["carry_in"] * (head in ("addc", "subc", "madc"))
    types, mode, rounding, flags = [], 0, 0, 0
    for word in words:
        word = f"by_{word}" if f"by_{word}" in MODES and operation in ("atom", "redux") else word
        if word.removesuffix("x2") in TYPES:
            types.append(TYPES[word.removesuffix("x2")])
            flags |= word.endswith("x2") << FLAGS["pairs"]
        elif word in MODES:
            mode = MODES[word]
        elif word in ROUNDINGS:
            rounding = ROUNDINGS[word]
        elif word in FLAGS:
            flags |= 1 << FLAGS[word]
        elif not _IGNORED.fullmatch(word):
            raise NotImplementedError(f"the emulator lacks .{word} in {name}")
    return Opcode(operation, *[*types, 0, 0][:2], mode, rounding, flags)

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

# Instructions whose modifiers say nothing more, by the first of these that their name starts with.
_BY_PREFIX = {
    **dict.fromkeys(("cp.async.commit", "cp.async.wait", "cp.async.bulk.commit", "cp.async.bulk.wait"), "nothing"),
    **dict.fromkeys(("cp.async.bulk.prefetch", "griddepcontrol", "createpolicy", "fence", "mbarrier.inval"), "nothing"),
    **dict.fromkeys(("wgmma.fence", "wgmma.commit", "wgmma.wait", "bar.warp", "setmaxnreg"), "join"),
    **dict.fromkeys(("bar.sync", "barrier.sync"), "barrier"),
    **dict.fromkeys(("tensormap.replace.tile.interleave_layout", "tensormap.replace.tile.fill_mode"), "nothing"),
    **{f"cp.async.bulk.tensor.{rank}d.shared": "read_box" for rank in (2, 3)},
    "cp.async.bulk.tensor.2d.global": "write_box",
    "cp.async.c": "copy",
    "tensormap.cp_fenceproxy": "copy_map",
    "mbarrier.init": "init",
    "mbarrier.arrive": "arrive",
    "mbarrier.try_wait.parity": "try_wait",
}
_RENAMED = {"cvta": "mov", "fma": "mad", "red": "atom", "tensormap": "set_map"}
_WITH_CARRY = ("addc", "subc", "madc")
_SYNONYMS = {"NaN": ["keeps_nan"], "nan": ["num", "unordered"], "shared::cta": ["shared"]}
_SYNONYMS |= {f"{name}u": [name, "unordered"] for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SYNONYMS |= {f"{name}i": [name, "to_whole"] for name in ROUNDINGS}
# Modifiers that change nothing where every access is done at once. Any other that is unknown is an error.
_IGNORED = re.compile(
    r"global|param|const|to|nc|c[sga]|L[12]::.*|relaxed|volatile|gpu|noftz|sync|aligned|uni|row|col|full|abs|clamp|[vx]\d|m\d+n\d+(k\d+)?"
    r"|replace|tile|b1024|mma_async"
)


class Opcode(NamedTuple):
    operation: str
    type: int = 0
    source: int = 0
    mode: int = 0
    rounding: int = 0
    flags: int = 0


@functools.cache
def opcode(name):
    if prefix := next((prefix for prefix in _BY_PREFIX if name.startswith(prefix)), None):
        return Opcode(_BY_PREFIX[prefix])
    head, *words = name.split(".")
    operation = head[:-1] if head in _WITH_CARRY else _RENAMED.get(head, head)
    if operation not in OPERATIONS:
        raise NotImplementedError(f"the emulator lacks {name}")
    words = [each for word in words for each in _SYNONYMS.get(word, [word])] + ["carry_in"] * (head in _WITH_CARRY)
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

"""One program to try, as text that a person can read and keep."""

import itertools
import linecache
import math
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F


def data(shape, dtype, seed, odd=False, layout="dense", device="cpu"):
    """Small whole numbers and halves, whose sums are exact in any order. `odd` adds NaN, infinities and extremes."""
    generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, dtype)
    order = list(range(len(shape)))
    order = {"reversed": order[::-1], "rotated": order[:1] + order[2:] + order[1:2]}.get(layout, order)
    strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
    for dim in reversed(order):
        if layout != "broadcast" or dim != 0:
            strides[dim], step = step, step * (max(shape[dim], 1) + 3 * (layout == "padded"))
    start = int(layout == "shifted")
    memory = torch.randint(-6, 7, [start + step], generator=generator)
    memory = memory > 0 if dtype is torch.bool else (memory / 2 if dtype.is_floating_point else memory).to(dtype)
    if odd and dtype is not torch.bool:
        limits = None if dtype.is_floating_point else torch.iinfo(dtype)
        for value in (limits.min, limits.max) if limits else (math.nan, math.inf, -math.inf, -0.0):
            memory[torch.randint(len(memory), [1 + len(memory) // 2000], generator=generator)] = value
    return memory.to(device).as_strided(shape, strides, start).detach()


def namespace(sizes, device="cpu"):
    on_device = {"data": lambda *args, **kwargs: data(*args, **kwargs, device=device), "device": device}
    return {"__name__": "case", "torch": torch, "F": F, **on_device, **dict(zip("abc", sizes, strict=True))}


def names_in(text):
    return re.findall(r"\b[xv]\d+\b", text)


def finds_sizes(text):
    """Whether these lines make a tensor whose size comes from data."""
    return bool(re.search(r"nonzero\(\)|= \w+\[\(", text.replace("count_nonzero", "")))


@dataclass(frozen=True)
class Case:
    """Lines that begin `x0 = ` make the inputs, from the sizes a, b and c. The rest are the function.

    With more than one set of sizes, it's compiled for symbolic sizes and run at each.
    """

    text: str
    sizes: tuple[tuple[int, int, int], ...] = ((2, 3, 4),)
    gradients: bool = False

    @property
    def lines(self):
        return [line.strip() for line in self.text.strip().splitlines()]

    @property
    def setup(self):
        return list(itertools.takewhile(re.compile(r"x\d+ = ").match, self.lines))

    def inputs(self, sizes, device):
        scope = namespace(sizes, device)
        exec("\n".join(self.setup), scope)
        return [scope[names_in(line)[0]] for line in self.setup]

    def function(self, device):
        head = f"def program({', '.join(names_in(line)[0] for line in self.setup)}):"
        source = "\n    ".join([head, *self.lines[len(self.setup) :]]) + "\n"
        name, scope = f"<case {hash(source):x}>", namespace(self.sizes[0], device)
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec"), scope)
        return scope["program"]

    def __repr__(self):
        text = "".join(f"    {line}\n" for line in self.lines)
        gradients = ", gradients=True" if self.gradients else ""
        return f'Case(\n    """\n{text}    """,\n    {self.sizes}{gradients},\n)'

"""Rebuilds an ATen graph from its Python source, for reproducer scripts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

_FUNCTIONS = {
    "Max": lambda *items: functools.reduce(torch.sym_max, items),
    "Min": lambda *items: functools.reduce(torch.sym_min, items),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % b),
}


def retrace(function: Callable[..., Any], hints: Mapping[str, int], inputs: Sequence[Any]) -> torch.fx.GraphModule:
    """An input is an expression of the symbols in `hints`, or a shape and strides of those, a dtype and a device."""
    env = ShapeEnv()
    names: dict[str, Any] = dict(_FUNCTIONS)
    for name, hint in hints.items():
        symbol = env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        names[name] = env.create_symintnode(symbol, hint=hint)

    def example(described: Any) -> Any:
        if isinstance(described, str):
            return eval(described, names)
        shape, strides = (list(map(example, part)) for part in described[:2])
        dtype = getattr(torch, described[2].removeprefix("torch."))
        return torch.empty_strided(shape, strides, dtype=dtype, device=described[3])

    with FakeTensorMode(shape_env=env, allow_non_fake_inputs=True):
        traced: torch.fx.GraphModule = make_fx(lambda *args: function(*args))(*map(example, inputs))
    return traced

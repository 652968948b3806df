"""Compiles an ATen graph once for any size, and again specialised for each of `compile_sizes`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from castiron.compat import symbolic
from castiron.jit.code import Code
from castiron.jit.size_dispatch import SizeDispatch, options_for
from castiron.options import Options
from castiron.serving.pieces import dynamic_size
from castiron.serving.uncapturable import check_split_at


def compile_for_sizes(
    gm: GraphModule, options: Options, compile_one: Callable[[Options], Code], set_stage: Callable[[str], None]
) -> Code:
    check_split_at(options)
    code = compile_one(options)
    if not options.compile_sizes:
        return code
    symbol, codes = dynamic_size(code.program), {}
    traced = next((size for size in _sizes(gm) if str(symbolic.expression(size)) == str(symbol)), None)
    if traced is None:
        return code
    for size in options.compile_sizes:
        if symbolic.may_be(traced, size):
            set_stage("compiling for compile_sizes")
            codes[size] = compile_one(options_for(options, str(symbol), size))
    binding = next(binding for binding in code.program.bindings if binding.symbol == symbol)
    return replace(code, by_size=SizeDispatch(binding, codes))


def _sizes(gm: GraphModule) -> Iterator[Any]:
    for node in gm.graph.find_nodes(op="placeholder"):
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            yield from (size for size in value.shape if isinstance(size, torch.SymInt))

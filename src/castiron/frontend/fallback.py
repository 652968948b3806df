"""Fallbacks and library calls: operators that a compiled program runs in PyTorch."""

import operator
from dataclasses import replace
from typing import Any, Literal

import torch

from castiron.compat.operators import is_higher_order, is_operator, is_random, qualified_name, returns_view
from castiron.errors import FallbackError
from castiron.frontend.context import Context
from castiron.frontend.host import Eager, Named, Slot, Wanted
from castiron.frontend.values import Value, flatten, map_leaves
from castiron.ir.dtype import DType
from castiron.ir.index import Expr, Index
from castiron.ir.layout import Shape, dense_strides, stride_order
from castiron.ir.operators import Host
from castiron.ir.scalar import Scalar

Kind = Literal["fallback", "library", "custom", "collective"]


def is_pytorchs(op: Any) -> bool:
    return qualified_name(op).startswith(("aten::", "prims::", "higher_order::"))


def _used_leaves(node: torch.fx.Node, fake: Any) -> list[bool]:
    if not isinstance(fake, list | tuple) or any(user.target is not operator.getitem for user in node.users):
        return [True for _ in flatten(fake)]
    taken = {user.args[1] for user in node.users if user.users}
    return [n in taken for n, item in enumerate(fake) for _ in flatten(item)]


def _is_cloned(node: torch.fx.Node) -> bool:
    """Whether the user clones the result explicitly, and not as a part of `contiguous` or `reshape`."""
    views = [node]
    for user in (user for view in views for user in view.users):
        if user.target is torch.ops.aten.clone.default:
            if user.kwargs.get("memory_format") in (None, torch.preserve_format):
                return True
        elif user.target is operator.getitem or returns_view(user.target):
            views.append(user)
    return False


def _static(indices: Shape) -> Any:
    return indices if all(isinstance(index, int) for index in indices) else None


def call_eager(ctx: Context, args: Any, kwargs: Any, kind: Kind = "fallback", pure: bool | None = None) -> Any:
    """Lowers the current operator to a call to PyTorch. Its operands get eager's strides."""
    if kind == "fallback" and ctx.options.strict:
        raise FallbackError(
            f"castiron has no kernel for {ctx.builder.origin}, and `strict` forbids running it in PyTorch"
        )
    operands = list(dict.fromkeys(leaf for leaf in flatten((args, kwargs)) if isinstance(leaf, Value)))
    sizes: list[Index] = []

    def slot(leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return Slot(operands.index(leaf), leaf.meta.foreign if leaf.meta else None)
        if isinstance(leaf, Expr | Scalar):
            sizes.append(leaf if isinstance(leaf, Expr) else ctx.sizes.as_index(leaf))
            number = None if isinstance(leaf, Expr) else bool if leaf.dtype is DType.BOOL else float
            return Slot(len(operands) + len(sizes) - 1, number)
        return Named(qualified_name(leaf)) if is_operator(leaf) else leaf

    args, kwargs = map_leaves(slot, (tuple(args), kwargs))
    spelled = map_leaves(lambda x: id(x) if isinstance(x, torch.fx.GraphModule) else x, (args, kwargs))
    leaves = list(flatten(ctx.fake))
    used = [n for n, is_used in enumerate(_used_leaves(ctx.node, ctx.fake)) if is_used]
    tensors = [n for n in used if isinstance(leaves[n], torch.Tensor)]

    found: dict[str, tuple[Any, int, int | None]] = {}  # the numbers that come from data, and where each is
    for n, leaf in enumerate(leaves):
        for dim, number in enumerate(leaf.shape) if isinstance(leaf, torch.Tensor) else [(None, leaf)]:
            if ctx.sizes.is_new(number):
                found.setdefault(str(number), (number, n, dim))
    defines = tuple(ctx.sizes.fresh(None if dim is None else 0) for _, _, dim in found.values())
    with ctx.sizes.checks_deferred():
        for (number, _, _), symbol in zip(found.values(), defines, strict=True):
            ctx.sizes.learn(number, symbol)
        metas = [ctx.sizes.meta(leaves[n]) for n in tensors]
        orders = [stride_order(meta.strides) for meta in metas]
        metas = [replace(m, strides=dense_strides(m.shape, order)) for m, order in zip(metas, orders, strict=True)]
        wanted = tuple(
            Wanted(n, m.fake.dtype, m.device, order, _static(m.shape), _static(m.strides), m.foreign is not None)
            for n, m, order in zip(tensors, metas, orders, strict=True)
        )
        numbers = tuple((n, dim) for _, n, dim in found.values())
        copies = kind == "custom" and _is_cloned(ctx.node)
        function = Eager(qualified_name(ctx.op), args, kwargs, repr(spelled), len(operands), wanted, numbers, copies)
        if pure is None:
            pure = (
                bool(wanted or numbers)
                and is_pytorchs(ctx.op)
                and not is_random(ctx.op)
                and not is_higher_order(ctx.op)
            )
        host = Host(str(ctx.op), kind, function)
        results = dict(zip(tensors, ctx.call(host, operands, metas, sizes, defines, pure), strict=True))
    numbered = iter(range(len(leaves)))
    return map_leaves(lambda _: results.get(next(numbered)), ctx.fake)

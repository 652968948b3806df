"""Numbers that come from tensors, and assertions."""

from typing import Any

import torch

from castiron.frontend.context import Context
from castiron.frontend.registry import lowers
from castiron.frontend.values import Value
from castiron.ir.dtype import DType
from castiron.ir.scalar import Ensure, Holds, Scalar


@lowers("_local_scalar_dense item prims::item")
def item(ctx: Context, x: Value) -> None:
    if ctx.sizes.is_new(ctx.fake) or not ctx.sizes.is_known(ctx.fake):
        low, high = (0, 1) if isinstance(ctx.fake, torch.SymBool) else ctx.sizes.bounds(ctx.fake)
        ctx.sizes.learn(ctx.fake, ctx.read(x, low, high))


@lowers("_assert_scalar")
def assert_scalar(ctx: Context, condition: Any, message: str) -> None:
    if isinstance(condition, Scalar):
        index = condition.index if isinstance(condition, Holds) else ctx.sizes.as_index(condition) - 1
        ctx.require(index, message)
    elif not condition:
        ctx.require(-1, message)


@lowers("_assert_async")
def assert_async(ctx: Context, x: Value, message: str = "Expected a tensor with a single nonzero value") -> None:
    flag = x[[0] * x.ndim].to(DType.BOOL)
    ctx.lowerer.effects.append(ctx.map((), lambda _: Ensure(flag, flag, message)).node)


@lowers("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size", raw=True)
def already_checked(ctx: Context, *args: Any, **kwargs: Any) -> None:
    """Metadata is checked while tracing, and a number's range where the number is found."""

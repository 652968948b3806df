"""Operators over lists of tensors, as optimizers use. Each is its plain operator, once for each tensor."""

from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.registry import lowers
from castiron.frontend.values import Value

_PLAIN = (
    "abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor "
    "frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow reciprocal round rsqrt sigmoid sign "
    "sin sinh sqrt sub tan tanh trunc zero"
)


@lowers(*(f"_foreach_{name}" for name in _PLAIN.split()), raw=True)
def foreach(ctx: Context, *args: Any, **kwargs: Any) -> list[Value]:
    name = ctx.name.partition(".")[0].removeprefix("aten::_foreach_")
    if any(isinstance(arg, Value) and arg.node.numel != 1 for arg in args):
        return NotImplemented  # a tensor of scalars, one for each member
    if name == "norm":
        name, args, kwargs = "linalg_vector_norm", args[:2], {}
    results = []
    for n, fake in enumerate(ctx.fake):
        members = (arg[n] if isinstance(arg, list | tuple) else arg for arg in args)
        results.append(ctx.delegate(f"aten::{name}.default", fake, *members, **kwargs))
    return NotImplemented if any(result is NotImplemented for result in results) else results

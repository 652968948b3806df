"""Finds calls that eager's kernel rejects but its fake version accepts, by running the kernel on zeros."""

from collections.abc import Sequence
from typing import Any

import torch

from castiron.compat import operators, symbolic, tracing
from castiron.frontend.context import Context
from castiron.frontend.values import flatten, map_leaves
from castiron.ir.index import minimum

# Sizes that suit nearly every operator. There are two, since a kernel may skip a resize to the size that it has.
_SMALL = (3, 4)
# These may reject the zeros themselves, and on a GPU that assertion would destroy the CUDA context.
_BY_VALUE = ("assert", "attention", "grouped_mm", "jagged", "padded_dense", "repeat_interleave")
_ANY_DTYPE = ("_to_copy", "clone", "copy", "cat", "stack", "lift_fresh_copy", "_local_scalar_dense")
_BEYOND_CUBLAS = ("_int_mm",)  # eager refuses sizes that its library lacks, which is no mistake of the user's
_CORE_WITHOUT_HALF = ("_cdist_forward", "_pdist_forward")  # a GPU has half precision for other core operators
_MOST_DIMENSIONS = 24  # that all of eager's GPU kernels take
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.float16)


def _may_overflow(number: Any, dtype: torch.dtype) -> bool:
    return isinstance(number, complex) or (isinstance(number, int | float) and abs(number) > torch.finfo(dtype).max)


def _is_plain(tensors: Sequence[torch.Tensor], leaves: Sequence[Any], has_half: bool) -> bool:
    """Whether all is in one dtype, and the kernel surely takes it."""
    dtype, *others = {x.dtype for x in tensors}
    is_common = dtype.is_floating_point and dtype.itemsize >= (2 if has_half else 4)
    fits = is_common and not others and all(x.ndim <= _MOST_DIMENSIONS for x in tensors)
    return fits and not any(_may_overflow(x, dtype) for x in leaves)


def _kind(leaf: Any) -> object:
    return (leaf.dtype, leaf.ndim, tracing.device_of(leaf)) if isinstance(leaf, torch.Tensor) else leaf


class Probe:
    def __init__(self, for_gpu: bool) -> None:
        self._for_gpu = for_gpu  # what was traced on the CPU will run on a GPU
        self._found: dict[object, str | None] = {}

    def refusal(self, op: Any, args: Any, kwargs: Any, result: Any) -> str | None:
        """The first line of eager's error for these fake arguments, or None if it has none or can't be asked."""
        if not self._is_worth_asking(op, list(flatten((args, kwargs))), list(flatten(result))):
            return None
        sizes_aside = [x for x in args if not (isinstance(x, list | tuple) and x and isinstance(x[0], int))]
        key = op, repr(map_leaves(_kind, (sizes_aside, kwargs)))
        if key not in self._found:
            # A backward's kernel trusts its sizes to fit, so it never gets small ones.
            suspect = "backward" in str(op) or any(tracing.refusal(op, args, kwargs, size) for size in _SMALL)
            self._found[key] = tracing.refusal(op, args, kwargs) if suspect else None
        return self._found[key]

    def _is_worth_asking(self, op: Any, leaves: Sequence[Any], results: Sequence[Any]) -> bool:
        namespace, _, name = operators.qualified_name(op).partition(".")[0].partition("::")
        if namespace != "aten" or name in (*_ANY_DTYPE, *_BEYOND_CUBLAS) or any(word in name for word in _BY_VALUE):
            return False
        if operators.returns_view(op) or operators.is_random(op) or operators.writes_arguments(op):
            return False
        given, made = ([x for x in each if isinstance(x, torch.Tensor)] for each in (leaves, results))
        tensors = given or made
        sizes = [size for x in tensors for size in x.shape]
        on_gpu = any(tracing.device_of(x).type != "cpu" for x in (*given, *made))
        if (
            not tensors
            or _is_plain(tensors, leaves, on_gpu and torch.Tag.core in op.tags and name not in _CORE_WITHOUT_HALF)
            or (on_gpu and not torch.cuda.is_available())
        ):
            return False
        if "backward" in name and tensors[0].is_floating_point():
            return False
        # Eager's float8 support depends on the GPU, and the CPU's half-precision support says nothing about a GPU's.
        if any(x.is_floating_point() and x.itemsize <= 1 + (self._for_gpu and not on_gpu) for x in tensors):
            return False
        return all(map(symbolic.has_example, (*leaves, *sizes))) and 0 not in map(symbolic.hint, sizes)


def require_fill_to_fit(ctx: Context) -> None:
    """Checks at run time that a symbolic fill value fits. Eager lets a negative one wrap in an unsigned dtype."""
    fills = (operators.schema_argument(ctx.node, name) for name in ("value", "fill_value"))
    fill = next((x.meta.get("val") for x in fills if isinstance(x, torch.fx.Node)), None)
    if isinstance(fill, torch.SymInt) and isinstance(ctx.fake, torch.Tensor) and ctx.fake.dtype in _NARROW:
        limits = (torch.finfo if ctx.fake.is_floating_point() else torch.iinfo)(ctx.fake.dtype)
        number, high = ctx.sizes.index(fill), int(limits.max)
        margin = minimum(high - number, number - (int(limits.min) or -high))
        ctx.require(margin, f"value cannot be converted to type {ctx.fake.dtype} without overflow")

"""Convolutions in any number of dimensions, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from castiron.frontend.context import Context
from castiron.frontend.fallback import call_eager
from castiron.frontend.lowerings.convolution_nodes import ConvolutionNodes, Sums, with_channels_last
from castiron.frontend.lowerings.pooling import for_each_dimension
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value, map_leaves
from castiron.ir.convolution import Axis, channels_last
from castiron.ir.dtype import DType
from castiron.ir.index import Index, estimate, product
from castiron.ir.scalar import Scalar


def _vendor_call(ctx: Context, fake: Any, tensors: Sequence[Value], *settings: Any) -> Any:
    """Calls the current operator in PyTorch, with channels-last operands where it has kernels for them."""
    rank = tensors[0].ndim

    def turned(result: torch.Tensor | None) -> torch.Tensor | None:
        if result is None:
            return None
        return result.new_empty([result.shape[dim] for dim in channels_last(rank)]).movedim(-1, 1)

    if rank > 3 and tensors[0].dtype is not DType.F64:
        fake, tensors = map_leaves(turned, fake), [with_channels_last(ctx, tensor) for tensor in tensors]
    args = (*tensors, *settings)
    return call_eager(Context(ctx.lowerer, ctx.node, ctx.name, fake, args, {}), args, {}, "library")


def _nodes(ctx: Context, weight: Value, geometry: Sequence[Sequence[Index]], groups: Index) -> ConvolutionNodes:
    taps = weight.shape[2:]
    window = map(Axis, taps, *(for_each_dimension(each, len(taps)) for each in geometry))
    return ConvolutionNodes(ctx, weight.dtype, groups, list(window))


def _only_suits_the_library(ctx: Context, x: Value, geometry: Sequence[Sequence[Index]]) -> bool:
    """Any other convolution on a GPU becomes a node for which the library is one candidate."""
    is_static = all(isinstance(number, int) for numbers in geometry for number in numbers)
    on_gpu = ctx.options.libraries and not ctx.runs_on_cpu
    return on_gpu and x.dtype.is_float and (x.dtype is DType.F64 or not is_static)


def _quicker_in_onednn(nodes: ConvolutionNodes, weight: Value) -> tuple[bool, bool]:
    """For the input gradient and the weight gradient. Where windows don't overlap, both are plain matmuls.

    Elsewhere a generated kernel packs each pixel once for every tap, and oneDNN's direct kernels don't.
    """
    ctx = nodes.ctx
    if not (ctx.runs_on_cpu and ctx.options.libraries):
        return False, False
    # A group that doesn't fill a vector is gathered element by element.
    is_narrow = estimate(weight.shape[1]) * 4 < ctx.target.vector_bytes
    is_matmul = not nodes.overlaps and not (is_narrow and nodes.groups != 1)
    return not is_matmul, not is_matmul or (is_narrow and product(weight.shape[2:]) != 1)


@lowers("convolution.default _convolution.default")
def convolution(ctx: Context, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Any:
    *geometry, transposed, _, groups = settings[:6]
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    ctx.require_shape((x.shape[1], weight.shape[0] % groups), (channels, 0))
    if bias is not None:
        ctx.require_shape(bias.shape, [weight.shape[1] * groups if transposed else weight.shape[0]])
    if 0 in ctx.out.shape:
        return ctx.empty(ctx.out.shape, ctx.out.dtype)
    sums: Sums
    if 0 in x.shape:
        sums = ctx.full(ctx.out.shape, 0, x.dtype).wide
    elif _only_suits_the_library(ctx, x, geometry):
        result = _vendor_call(ctx, ctx.fake, (x, weight), None, *settings)  # the bias is cheaper in the next kernel
        if bias is None:
            return result
        sums = result.wide
    else:
        nodes = _nodes(ctx, weight, geometry, groups)
        sums = (nodes.input_gradient if transposed else nodes.output)(x, weight, ctx.out.shape[2:])

    def body(at: At) -> Scalar:
        value = sums(at)
        return value if bias is None else value + bias[at[1],].to(value.dtype)

    return ctx.result(body)


@lowers("convolution_backward.default")
def convolution_backward(ctx: Context, grad: Value, x: Value, weight: Value, *settings: Any) -> Any:
    _, *geometry, transposed, _, groups, wanted = settings
    grads: list[Value | None] = [None, None]
    if any(0 in each.shape for each in (grad, x, weight)):
        grads = [ctx.full(each.shape, 0, each.dtype) if wanted[n] else None for n, each in enumerate((x, weight))]
    else:
        nodes = _nodes(ctx, weight, geometry, groups)
        vendors = (True, True) if _only_suits_the_library(ctx, x, geometry) else _quicker_in_onednn(nodes, weight)
        if any(asked := [wanted[n] and vendors[n] for n in range(2)]):
            fake = (*(each if is_asked else None for each, is_asked in zip(ctx.fake[:2], asked, strict=True)), None)
            grads = list(_vendor_call(ctx, fake, (grad, x, weight), *settings[:-1], [*asked, False])[:2])
        # The weight gradient goes first, so that the input gradient's kernel is next to those that read it.
        if wanted[1] and not asked[1]:
            sums = nodes.weight_gradient(x, grad) if transposed else nodes.weight_gradient(grad, x)
            grads[1] = ctx.result(sums, ctx.outs[1])
        if wanted[0] and not asked[0]:
            sums = (nodes.output if transposed else nodes.input_gradient)(grad, weight, x.shape[2:])
            grads[0] = ctx.result(sums, ctx.outs[0])
    if not wanted[2]:
        return *grads, None
    return *grads, ctx.reduce("add", grad.shape, [0, *range(2, grad.ndim)], grad.wide, keep=False)

"""Softmax, and the layer, RMS, group and batch norms, with their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from castiron.frontend.context import Context
from castiron.frontend.lower import UnsupportedGraph
from castiron.frontend.lowerings.reductions import count_of, dims_of, mean_of, moments
from castiron.frontend.lowerings.views import reshaped
from castiron.frontend.registry import lowers
from castiron.frontend.values import TORCH_DTYPES, At, InvalidArguments, Operand, Value, element
from castiron.ir.dtype import DType
from castiron.ir.index import Index
from castiron.ir.scalar import Scalar, apply, select

Body = Callable[[At], Scalar]


def _softmax_parts(ctx: Context, x: Value, dim: int) -> tuple[Value, Value, Value]:
    """The largest value, the exponentials once it is subtracted, and their sum."""
    dims = dims_of(x, dim)
    top = ctx.reduce("max", x.shape, dims, x.wide)
    powers = ctx.map(x.shape, lambda at: apply("exp", x.wide(at) - top.at(at)))
    return top, powers, ctx.reduce("add", x.shape, dims, powers.at)


@lowers("_softmax")
def softmax(ctx: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    _, powers, total = _softmax_parts(ctx, x, dim)
    scale = ctx.map(total.shape, lambda at: 1 / total[at])
    return ctx.result(lambda at: powers[at] * scale.at(at))


@lowers("_safe_softmax")
def safe_softmax(ctx: Context, x: Value, dim: int, dtype: Any = None) -> Value:
    """A row that is masked out altogether gives zeros."""
    top, powers, total = _softmax_parts(ctx, ctx.cast(x, ctx.out.dtype), dim)
    scale = ctx.map(total.shape, lambda at: 1 / total[at])
    return ctx.result(lambda at: select(top.at(at).eq(top.dtype.lowest), 0, powers[at] * scale.at(at)))


@lowers("_log_softmax")
def log_softmax(ctx: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    top, _, total = _softmax_parts(ctx, x, dim)
    log = ctx.map(total.shape, lambda at: apply("log", total[at]))
    return ctx.result(lambda at: x.wide(at) - top.at(at) - log.at(at))


@lowers("_softmax_backward_data")
def softmax_backward(ctx: Context, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    if grad.dtype is not y.dtype:
        raise InvalidArguments
    total = ctx.reduce("add", y.shape, dims_of(y, dim), lambda at: grad.wide(at) * y.wide(at))
    return ctx.result(lambda at: y.wide(at) * (grad.wide(at) - total.at(at)))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(ctx: Context, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    total = ctx.reduce("add", y.shape, dims_of(y, dim), grad.wide)
    return ctx.result(lambda at: grad.wide(at) - apply("exp", y.wide(at)) * total.at(at))


# What the norms share. Their weights and statistics are first given shapes that broadcast against the input.


def _statistics(ctx: Context, x: Value, dims: Sequence[int], eps: Operand) -> tuple[Value, Value, Value]:
    """The mean, the reciprocal of the standard deviation, and the sum of squares."""
    mean, squares = moments(ctx, x, dims, x.dtype.widened)
    count, small = count_of(x.shape, dims, mean.dtype), element(eps, (), mean.dtype)
    return mean, ctx.map(mean.shape, lambda at: apply("rsqrt", squares[at] / count + small)), squares


def _affine(value: Scalar, at: At, weight: Value | None, bias: Value | None = None) -> Scalar:
    value = value if weight is None else value * weight.at(at).to(value.dtype)
    return value if bias is None else value + bias.at(at).to(value.dtype)


def _centred(x: Value, mean: Value | None) -> Body:
    return x.wide if mean is None else lambda at: x.wide(at) - mean.at(at).to(x.dtype.widened)


def _standardised(x: Value, mean: Value | None, scale: Value) -> Body:
    return lambda at: _centred(x, mean)(at) * scale.at(at).to(x.dtype.widened)


def _norm_backward(
    ctx: Context, grad: Value, x: Value, mean: Value | None, scale: Value, weight: Value | None, dims: Sequence[int]
) -> Value:
    standard, wide = _standardised(x, mean, scale), x.dtype.widened

    def weighted(at: At) -> Scalar:
        return _affine(grad.at(at).to(wide), at, weight)

    level = None if mean is None else mean_of(ctx, x.shape, dims, weighted)
    slope = mean_of(ctx, x.shape, dims, lambda at: weighted(at) * standard(at))

    def body(at: At) -> Scalar:
        centred = weighted(at) if level is None else weighted(at) - level.at(at)
        return ((centred - standard(at) * slope.at(at)) * scale.at(at).to(wide)).to(x.dtype)

    return ctx.map(x.shape, body)


def _affine_backward(ctx: Context, grad: Value, factor: Body, dims: Sequence[int]) -> tuple[Value, Value]:
    """The sums of the gradient times a factor, and of the gradient alone."""

    def weight_term(at: At) -> Scalar:
        value = factor(at)
        return grad.at(at).to(value.dtype) * value

    return ctx.reduce("add", grad.shape, dims, weight_term), ctx.reduce("add", grad.shape, dims, grad.wide)


def _as_results(ctx: Context, *values: Value | None) -> list[Value | None]:
    return [out and value and reshaped(ctx, value, out.shape) for value, out in zip(values, ctx.outs, strict=True)]


def _in_shape(ctx: Context, shape: Sequence[Index], *values: Value | None) -> list[Any]:
    return [
        None if value is None or value.shape == (0,) != tuple(shape) else reshaped(ctx, value, shape)
        for value in values
    ]


# Over the last dimensions.


@lowers("native_layer_norm")
def layer_norm(ctx: Context, x: Value, shape: Sequence[Index], weight: Any, bias: Any, eps: Operand) -> Any:
    if 0 in shape:
        return NotImplemented
    mean, scale, _ = _statistics(ctx, x, range(x.ndim - len(shape), x.ndim), eps)
    return ctx.result(lambda at: _affine(_standardised(x, mean, scale)(at), at, weight, bias)), mean, scale


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    ctx: Context, grad: Value, x: Value, shape: Sequence[Index], mean: Value, scale: Value, weight: Any, *rest: Any
) -> Any:
    outer = x.ndim - len(shape)
    mean, scale = (reshaped(ctx, value, (*x.shape[:outer], *[1] * len(shape))) for value in (mean, scale))
    input_grad = _norm_backward(ctx, grad, x, mean, scale, weight, range(outer, x.ndim))
    return _as_results(ctx, input_grad, *_affine_backward(ctx, grad, _standardised(x, mean, scale), range(outer)))


@lowers("_fused_rms_norm")
def rms_norm(ctx: Context, x: Value, shape: Sequence[Index], weight: Any, eps: Operand | None) -> Any:
    wide = x.dtype.widened
    small = element(torch.finfo(TORCH_DTYPES[wide]).eps if eps is None else eps, (), wide)
    power = mean_of(ctx, x.shape, range(x.ndim - len(shape), x.ndim), lambda at: x.wide(at) * x.wide(at))
    scale = ctx.map(power.shape, lambda at: apply("rsqrt", power[at] + small))
    return ctx.result(lambda at: _affine(_standardised(x, None, scale)(at), at, weight)), scale


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(ctx: Context, grad: Value, x: Value, shape: Any, scale: Value, weight: Any, wanted: Any) -> Any:
    outer = x.ndim - len(shape)
    scale = reshaped(ctx, scale, (*x.shape[:outer], *[1] * len(shape)))
    weight_grad, _ = _affine_backward(ctx, grad, _standardised(x, None, scale), range(outer))
    return _as_results(ctx, _norm_backward(ctx, grad, x, None, scale, weight, range(outer, x.ndim)), weight_grad)


# Over groups of channels.


def _grouped(ctx: Context, x: Value, groups: Index) -> Value:
    return reshaped(ctx, x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@lowers("native_group_norm")
def group_norm(ctx: Context, x: Value, weight: Any, bias: Any, n: Any, c: Any, area: Any, groups: int, eps: Any) -> Any:
    x = _grouped(ctx, x, groups)
    mean, scale, _ = _statistics(ctx, x, range(2, x.ndim), eps)
    weight, bias = _in_shape(ctx, (*x.shape[1:3], *[1] * (x.ndim - 3)), weight, bias)
    y = ctx.map(x.shape, lambda at: _affine(_standardised(x, mean, scale)(at), at, weight, bias).to(x.dtype))
    return _as_results(ctx, y, mean, scale)


@lowers("native_group_norm_backward")
def group_norm_backward(ctx: Context, grad: Value, x: Value, mean: Any, scale: Any, weight: Any, *rest: Any) -> Any:
    grad, x = (_grouped(ctx, value, rest[3]) for value in (grad, x))
    mean, scale = _in_shape(ctx, (*x.shape[:2], *[1] * (x.ndim - 2)), mean, scale)
    (weight,) = _in_shape(ctx, (*x.shape[1:3], *[1] * (x.ndim - 3)), weight)
    wide, dims = x.dtype.widened, range(2, x.ndim)
    # One pass over the pixels gives two sums for each channel of each image, and all else follows from those.
    products, sums = _affine_backward(ctx, grad, _centred(x, mean), dims[1:])
    standard = ctx.map(sums.shape, lambda at: products[at] * scale.at(at).to(wide))
    count = count_of(x.shape, dims, wide)

    def over_group(value: Value) -> Value:
        total = ctx.reduce("add", value.shape, [2], lambda at: _affine(value[at].to(wide), at, weight))
        return ctx.map(total.shape, lambda at: total[at] / count)

    level, slope = over_group(sums), over_group(standard)

    def body(at: At) -> Scalar:
        value = _affine(grad.at(at).to(wide), at, weight) - level.at(at)
        return ((value - _standardised(x, mean, scale)(at) * slope.at(at)) * scale.at(at).to(wide)).to(x.dtype)

    affine_grads = (ctx.reduce("add", each.shape, [0], each.at) for each in (standard, sums))
    return _as_results(ctx, ctx.map(x.shape, body), *affine_grads)


# Over the batch.


def _by_channel(ctx: Context, x: Value, *values: Value | None) -> list[Any]:
    return _in_shape(ctx, (x.shape[1], *[1] * (x.ndim - 2)), *values)


def _running_scale(ctx: Context, variance: Value, eps: Operand, wide: DType) -> Value:
    return ctx.map(variance.shape, lambda at: 1 / apply("sqrt", variance[at].to(wide) + element(eps, (), wide)))


@lowers("native_batch_norm _native_batch_norm_legit_functional")
def batch_norm(
    ctx: Context, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: Any, eps: Any
) -> Any:
    weight, bias, *running = _by_channel(ctx, x, weight, bias, mean, variance)
    wide, dims = x.dtype.widened, [0, *range(2, x.ndim)]
    if training:
        if running[0] is not None and len(ctx.outs) < 5:
            return NotImplemented  # it would change the running statistics in place
        if running[0] is not None and running[0].dtype is not running[1].dtype:
            # Eager's GPU kernel writes both in the dtype of the first, and the traced dtypes don't say so.
            raise UnsupportedGraph(f"the running mean and variance of {ctx.builder.origin} differ in dtype")
        mean, scale, squares = _statistics(ctx, x, dims, eps)
        y = ctx.result(lambda at: _affine(_standardised(x, mean, scale)(at), at, weight, bias))
        unbiased = ctx.map(squares.shape, lambda at: squares[at] / (count_of(x.shape, dims, wide) - 1))
        share = element(momentum, (), wide)

        def blended(old: Value, new: Value) -> Value:
            return ctx.map(new.shape, lambda at: share * new[at] + (1 - share) * old.at(at).to(wide))

        running = running if running[0] is None else list(map(blended, running, (mean, unbiased)))
    else:
        mean, scale = running[0], _running_scale(ctx, running[1], eps, wide)
        gain = ctx.map(scale.shape, lambda at: _affine(scale[at], at, weight))
        shift = ctx.map(scale.shape, lambda at: _affine(-(mean[at].to(wide) * gain[at]), at, None, bias))
        y = ctx.result(lambda at: apply("fma", x.wide(at), gain.at(at), shift.at(at)))
    return _as_results(ctx, *[y, mean, scale, *running][: len(ctx.outs)])


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_inference(ctx: Context, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    return batch_norm(ctx, x, weight, bias, mean, variance, False, *rest)


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(ctx: Context, x: Value, weight: Any, bias: Any, *rest: Any) -> Any:
    return batch_norm(ctx, x, weight, bias, None, None, *rest)


@lowers("native_batch_norm_backward batch_norm_backward")
def batch_norm_backward(ctx: Context, grad: Value, x: Value, weight: Any, *rest: Any) -> Any:
    training, eps = rest[4:6]
    weight, mean, scale = _by_channel(ctx, x, weight, *(rest[2:4] if training else rest[:2]))
    wide, dims = x.dtype.widened, [0, *range(2, x.ndim)]
    scale = scale if training else _running_scale(ctx, scale, eps, wide)
    centred = _centred(x, mean)
    products, bias_grad = _affine_backward(ctx, grad, centred, dims)
    weight_grad = ctx.map(products.shape, lambda at: products[at] * scale.at(at).to(wide))
    gain = ctx.map(scale.shape, lambda at: _affine(scale[at].to(wide), at, weight))
    count = count_of(x.shape, dims, wide)
    level = ctx.map(bias_grad.shape, lambda at: bias_grad[at].to(wide) / count)
    slope = ctx.map(weight_grad.shape, lambda at: weight_grad[at] * scale.at(at).to(wide) / count)

    def body(at: At) -> Scalar:
        value = grad.at(at).to(wide)
        return ((value - level.at(at) - centred(at) * slope.at(at) if training else value) * gain.at(at)).to(x.dtype)

    return _as_results(ctx, ctx.map(x.shape, body), weight_grad, bias_grad)

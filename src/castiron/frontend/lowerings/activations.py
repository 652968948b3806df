"""Activation functions and their gradients."""

import math

from castiron.frontend.context import Context
from castiron.frontend.lowerings.pointwise import equals, pointwise, times
from castiron.frontend.registry import lowers
from castiron.frontend.values import Operand, Value, element
from castiron.ir.scalar import Scalar, apply, select

_SQRT_HALF = math.sqrt(0.5)
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

pointwise("relu")(lambda x: apply("max", x, 0))
pointwise("threshold")(lambda x, threshold, value: select(x <= threshold, value, x))
pointwise("threshold_backward")(lambda grad, x, threshold: select(x <= threshold, 0, grad))
pointwise("hardtanh")(lambda x, low=-1, high=1: apply("min", apply("max", x, low), high))
pointwise("hardtanh_backward")(lambda grad, x, low, high: select((x <= low) | (x >= high), 0, grad))
pointwise("leaky_relu")(lambda x, slope=0.01: select(x > 0, x, x * slope))
pointwise("leaky_relu_backward")(lambda grad, x, slope, is_result: select(x > 0, grad, grad * slope))
pointwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("silu")(lambda x: x / (1 + apply("exp", -x)))
pointwise("hardswish")(lambda x: x * apply("min", apply("max", x + 3, 0), 6) / 6)
pointwise("hardsigmoid")(lambda x: apply("min", apply("max", x + 3, 0), 6) / 6)
pointwise("mish")(lambda x: x * apply("tanh", apply("log1p", apply("exp", x))))


@pointwise("sigmoid")
def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + apply("exp", -x))


@pointwise("silu_backward")
def silu_backward(grad: Scalar, x: Scalar) -> Scalar:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@pointwise("mish_backward")
def mish_backward(grad: Scalar, x: Scalar) -> Scalar:
    gate = apply("tanh", apply("log1p", apply("exp", x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@pointwise("gelu")
def gelu(x: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "tanh":
        return 0.5 * x * (1 + apply("tanh", _GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))))
    return x * 0.5 * (1 + apply("erf", x * _SQRT_HALF))


@pointwise("gelu_backward")
def gelu_backward(grad: Scalar, x: Scalar, approximate: str = "none") -> Scalar:
    square = x * x
    if approximate == "tanh":
        tanh = apply("tanh", _GELU_SCALE * (x + _GELU_CUBIC * (square * x)))
        slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * square)
        return grad * (0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * slope)
    density = apply("exp", square * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + apply("erf", x * _SQRT_HALF)) + x * density)


@pointwise("softplus")
def softplus(x: Scalar, beta: Scalar | int = 1, threshold: Scalar | int = 20) -> Scalar:
    scaled = times(x, beta)
    smooth = apply("log1p", apply("exp", scaled))
    return select(scaled > threshold, x, smooth if equals(beta, 1) else smooth / beta)


@pointwise("elu")
def elu(x: Scalar, alpha: Scalar | int = 1, scale: Scalar | int = 1, input_scale: Scalar | int = 1) -> Scalar:
    return times(select(x > 0, x, times(apply("expm1", times(x, input_scale)), alpha)), scale)


@lowers("native_dropout_backward")
def dropout_backward(ctx: Context, grad: Value, mask: Value, scale: Operand) -> Value:
    wide = ctx.out.dtype.widened
    return ctx.result(lambda at: grad.at(at).to(wide) * mask.at(at).to(wide) * element(scale, at, wide))


@pointwise("hardshrink_backward softshrink_backward")
def shrink_backward(grad: Scalar, x: Scalar, limit: Scalar) -> Scalar:
    return select(apply("abs", x) <= limit, 0, grad)

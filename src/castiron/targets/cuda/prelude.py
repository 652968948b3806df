# mypy: ignore-errors
"""Triton functions for generated kernels. This file is read as text, and a kernel gets a copy of those it calls."""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice


@triton.jit
def _add(a, b):
    return a + b


@triton.jit
def _mul(a, b):
    return a * b


@triton.jit
def _max(a, b):
    if a.dtype == tl.float64:
        return tl.where((a > b) | (a != a), a, b)
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _min(a, b):
    if a.dtype == tl.float64:
        return tl.where((a < b) | (a != a), a, b)
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _logaddexp(a, b):
    return _max(a, b) + libdevice.log1p(libdevice.exp(-tl.where(a == b, 0.0, tl.abs(a - b))))


@triton.jit
def _ptx(instruction: tl.constexpr, x):
    return tl.inline_asm_elementwise(instruction + " $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _grid(action: tl.constexpr):
    tl.inline_asm_elementwise("griddepcontrol." + action + "; mov.b32 $0, 0;", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def _fetch(address, size: tl.constexpr, wanted):
    # One thread of the block asks.
    first: tl.constexpr = "{ .reg .pred p; mov.u32 $0, %tid.x; setp.lt.u32 p, $0, $3;"
    ask: tl.constexpr = first + " @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    operands = [address.to(tl.int64), tl.full([], size, tl.int32), wanted.to(tl.int32)]
    tl.inline_asm_elementwise(ask, "=&r,l,r,r", operands, tl.int32, False, 1)


@triton.jit
def _fail(status, site, code: tl.constexpr, failed):
    # Only the first failure counts: later ones may follow from it. The fence lets the host read which one trapped.
    first: tl.constexpr = "{ .reg .pred p; setp.eq.b32 p, $1, 0; @p bra passed; ld.volatile.global.b32 $0, [$2];"
    store: tl.constexpr = " setp.ne.b32 p, $0, 0; @p bra passed; st.volatile.global.b32 [$2], $3;"
    trap: tl.constexpr = " setp.eq.b32 p, $4, 0; @p bra passed; fence.sc.sys; trap; passed: }"
    traps = (site >> (32 + min(code, 31))).to(tl.int32) & 1
    operands = [failed.to(tl.int32), status.to(tl.int64), site.to(tl.int32) + code, traps]
    tl.inline_asm_elementwise(first + store + trap, "=&r,r,l,r,r", operands, tl.int32, False, 1)


@triton.jit
def _divide(a, b):
    # Rounds as IEEE does, without the branch that div.rn takes on zeros. The scale keeps every step in range.
    size = tl.abs(b)
    scale = tl.where(tl.minimum(tl.abs(a), size) < 2.0**-100, 2.0**64, tl.where(size > 2.0**126, 0.25, 1.0))
    top, bottom = a * scale, b * scale
    guess = _ptx("rcp.approx.ftz.f32", bottom)
    inverse = tl.fma(tl.fma(bottom * -1.0, guess, 1.0), guess, guess)
    approx, near = top * guess, top * inverse
    fine = tl.fma(tl.fma(bottom * -1.0, near, top), inverse, near)
    return tl.where((fine != approx) & (tl.abs(fine) < float("inf")), fine, approx)


@triton.jit
def _exp(x):
    # 2**whole * 2**rest. The power is built from bits, and is a normal number even where the result is not.
    rounded = tl.fma(tl.clamp(x, -87.0, 87.0), 1.4426950216293335, 12583039.0)
    rest = tl.fma(x, 1.925963033500011e-08, tl.fma(x, 1.4426950216293335, 12583039.0 - rounded))
    return _ptx("ex2.approx.ftz.f32", rest) * (rounded.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _round_as_bf16(x):
    # The upper half of a pair of bfloat16 is already a float32. Converting one alone is several times slower.
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.float32, True, 1)


@triton.jit
def _approx_sigmoid(x):
    return _ptx("rcp.approx.ftz.f32", 1.0 + _ptx("ex2.approx.ftz.f32", x * -1.4426950408889634))


@triton.jit
def _approx_tanh(x):
    # Near zero the difference would cancel, and two terms of the series do.
    far = tl.fma(_ptx("rcp.approx.ftz.f32", 1.0 + _ptx("ex2.approx.ftz.f32", x * 2.8853900817779268)), -2.0, 1.0)
    square = x * x
    return tl.where(square < 0.005, x * tl.fma(square, -0.33333334, 1.0), far)


@triton.jit
def _approx_erfc(size):
    # 2**p(size), within 3e-6.
    p = tl.fma(tl.fma(size, -0.002693262, 0.0288285), size, -0.14796254)
    return _ptx("ex2.approx.ftz.f32", tl.fma(tl.fma(p, size, -0.9187176), size, -1.6278778) * size)


@triton.jit
def _approx_erf_plus_one(x):
    tail = _approx_erfc(tl.abs(x))
    return tl.where(x < 0.0, tail, 2.0 - tail)


@triton.jit
def _approx_erf(x):
    # Near zero the difference would cancel, and the first term of the series does.
    size = tl.abs(x)
    bits = (1.0 - _approx_erfc(size)).to(tl.int32, bitcast=True)
    signed = (bits | (x.to(tl.int32, bitcast=True) & -0x80000000)).to(tl.float32, bitcast=True)
    return tl.where(size < 0.01, x * 1.1283792, signed)


@triton.jit
def _floor_divide(a, b):
    # Triton's analysis takes every dividend to be nonnegative, so it only ever gets such.
    a = tl.where(b < 0, -a, a)
    flip = a >> (a.dtype.primitive_bitwidth - 1)
    return tl.where(b == 0, 0, ((a ^ flip) // tl.maximum(tl.abs(b), 1)) ^ flip)


@triton.jit
def _floor_modulo(a, b):
    return tl.where(b == 0, 0, a - _floor_divide(a, b) * b)


@triton.jit
def _quotient(a, b):
    unsigned: tl.constexpr = tl.uint64 if a.dtype.primitive_bitwidth == 64 else tl.uint32
    signed: tl.constexpr = tl.int64 if a.dtype.primitive_bitwidth == 64 else tl.int32
    size = (tl.abs(a.to(signed)).to(unsigned) // tl.abs(tl.where(b == 0, 1, b.to(signed))).to(unsigned)).to(signed)
    return tl.where(b == 0, 0, tl.where((a < 0) != (b < 0), -size, size)).to(a.dtype)


@triton.jit
def _remainder(a, b):
    return tl.where(b == 0, tl.full([], 0, a.dtype), a - _quotient(a, b) * b)


@triton.jit
def _shift_left(a, count):
    return tl.where((count >= 0) & (count < a.dtype.primitive_bitwidth), a << count, tl.full([], 0, a.dtype))


@triton.jit
def _shift_right(a, count):
    return tl.where((count >= 0) & (count < a.dtype.primitive_bitwidth), a >> count, tl.where(a < 0, -1, 0).to(a.dtype))


@triton.jit
def _from_e4m3(bits):
    size = (bits & 0x7F).to(tl.int32)
    value = tl.where(size == 0x7F, float("nan"), (size << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32))
    return value * tl.where(bits >= 0x80, -256.0, 256.0)


@triton.jit
def _from_e5m2(x):
    return (x.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _round_to_byte(x, fraction: tl.constexpr, bias: tl.constexpr, overflow: tl.constexpr):
    # The bits of the nearest 8-bit float, or `overflow` with the sign if there is none.
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    dropped: tl.constexpr = 23 - fraction
    normal = (size - ((127 - bias) << 23) + (1 << dropped - 1) - 1 + ((size >> dropped) & 1)) >> dropped
    anchor: tl.constexpr = 2.0 ** (24 - bias - fraction)  # adding it leaves a subnormal's bits in the lowest places
    subnormal = (tl.abs(x) + anchor).to(tl.int32, bitcast=True) & 0xFF
    code = tl.minimum(tl.where(size < ((128 - bias) << 23), subnormal, normal), overflow)
    return (tl.where(x != x, 0x7F, code) | ((bits >> 24) & 0x80)).to(tl.uint8)

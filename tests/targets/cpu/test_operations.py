"""Every operation and cast of the IR, as scalars and as vectors, against PyTorch."""

import itertools
import math

import torch

from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Var
from castiron.ir.scalar import OPERATIONS, result_dtype
from helpers.cpu_machines import Job, every_machine, torch_dtype

FLOATS = [
    0,
    -0.0,
    0.3,
    0.5,
    -0.5,
    1,
    -1,
    1.5,
    2.5,
    -2.5,
    -7.7,
    100,
    1e-42,
    8388609,
    1e30,
    math.inf,
    -math.inf,
    math.nan,
]
INTEGERS = [0, 1, -1, 2, -3, 7, 8, 15, 16, 31, 32, 63, 64, 127, -128, 255, -32768, -(2**31), 2**31 - 1, -(2**63), 3**39]
NAMES = {"max": "maximum", "min": "minimum", "shl": "bitwise_left_shift", "shr": "bitwise_right_shift"}
NAMES |= {op: f"bitwise_{op}" for op in ("and", "or", "xor", "not")}
# The greatest error in units of the last place.
ULPS = {
    "exp": 1.5,
    "exp2": 1.5,
    "expm1": 2.5,
    "log": 1.5,
    "log2": 2.5,
    "log1p": 2,
    "tanh": 6,
    "erf": 8,
    "sin": 2.5,
    "cos": 2.5,
    "rsqrt": 1.5,
}


def samples(dtype):
    if dtype.is_float:
        return torch.tensor(FLOATS, dtype=torch.float64).to(torch_dtype(dtype))
    return torch.tensor(INTEGERS).to(torch_dtype(dtype))


def padded(values):
    return torch.cat([values, *[values[:1]] * (-len(values) % 16)])


def elementwise(cases, lanes):
    """One kernel for cases (op, inputs, dtypes, result dtype) of one length, which has the outputs in its buffers."""
    lane, task = Var("lane", lanes), Var("task", len(cases[0][1][0]) // lanes)
    at, along = (task * lanes + lane, (lane,)) if lanes > 1 else (task, ())
    arguments, buffers, body, numbers, read, outputs = [], [], [], itertools.count(), {}, []

    def argument(tensor, dtype):
        buffers.append(tensor)
        arguments.append(ir.Argument(len(arguments), dtype))
        return arguments[-1]

    for op, inputs, dtypes, dtype in cases:
        for tensor, given in zip(inputs, dtypes, strict=True):
            if id(tensor) not in read:
                read[id(tensor)] = ir.Register(next(numbers), given, along)
                body.append(ir.Read(read[id(tensor)], argument(tensor, given), at))
        result = ir.Register(next(numbers), dtype, along)
        outputs.append(torch.empty(len(inputs[0]), dtype=torch_dtype(dtype)))
        body.append(ir.Compute(result, op, tuple(read[id(tensor)] for tensor in inputs)))
        body.append(ir.Write(argument(outputs[-1], dtype), at, result))
    return Job(ir.Kernel("elementwise", tuple(arguments), (), task, along, tuple(body)), buffers), outputs


def run(machine, groups, widths):
    """Each case, with its outputs at each width."""
    built = [[elementwise(cases, lanes) for lanes in widths] for cases in groups]
    machine.run([job for row in built for job, _ in row])
    for cases, row in zip(groups, built, strict=True):
        yield from zip(cases, zip(*(outputs for _, outputs in row), strict=True), strict=True)


def assert_same(got, expected, what):
    if expected.is_floating_point():
        got, expected = got.double(), expected.double()
        same = (got.view(torch.int64) == expected.view(torch.int64)) | (got.isnan() & expected.isnan())
    else:
        same = got.long() == expected.long()
    assert same.all(), f"{what} at {(~same).nonzero()[:4, 0]}: {got[~same][:4]}, not {expected[~same][:4]}"


def reference(op, *inputs):
    a, b = inputs[0], inputs[-1]
    if op in ("quotient", "remainder") and not a.is_floating_point():
        unsafe = (b == 0) | (b.long() == -1)
        b = torch.where(unsafe, 1, b)
        return torch.where(unsafe, a * inputs[1], a.div(b, rounding_mode="trunc")) if op == "quotient" else a.fmod(b)
    if op == "remainder":
        return torch.stack([x.fmod(y) for x, y in zip(a, b, strict=True)])  # the vector form overflows
    if op == "mulhi":
        return ((a.long() & 0xFFFFFFFF) * (b.long() & 0xFFFFFFFF) >> 32).int()
    if op == "fma":
        return a * inputs[1] + b
    return getattr(torch, NAMES.get(op, op))(*inputs)


@every_machine
def test_operations(machine):
    groups = []
    for dtype in DType:
        values = samples(dtype)
        count = len(values)
        a, b = padded(values.repeat(count)), padded(torch.cat([value.expand(count) for value in values]))
        cases = [("select", (padded(torch.arange(count**2) % 3 == 0), a, b), (DType.BOOL, dtype, dtype), dtype)]
        for op, signature in OPERATIONS.items():
            dtypes = (dtype,) * signature.arity
            try:
                if op != "mulhi" or dtype is DType.I32:
                    cases.append((op, (a, b, a)[: signature.arity], dtypes, result_dtype(op, dtypes)))
            except TypeError:
                continue
        groups.append(cases)
    for (op, inputs, dtypes, dtype), outputs in run(machine, groups, (1, machine.lanes // 2, machine.lanes)):
        what = f"{op} of {dtypes[-1]}"
        for got in outputs[1:]:
            assert_same(got, outputs[0], what + " as a vector")
        if op == "select":
            assert_same(
                outputs[0], torch.where(inputs[0], *(x.to(torch_dtype(dtype.widened)) for x in inputs[1:])), what
            )
        elif dtype.is_float and (OPERATIONS[op].cost > 4 or op in ("fma", "max", "min")):
            torch.testing.assert_close(outputs[0], reference(op, *inputs), equal_nan=True, msg=f"{what}: {{}}".format)
        else:
            assert_same(outputs[0], reference(op, *inputs), what)


@every_machine
def test_casts(machine):
    groups = []
    for source in DType:
        values = padded(samples(source))
        # Out of an integer's range, C and PyTorch both leave the result open.
        small = padded(torch.tensor([0, 0.9, 1, 2.5, 100.7, 112] + [3] * 15, dtype=torch.float64)).to(values.dtype)
        signed = (-small.double()).to(values.dtype)
        cases = [("bitcast", (values,), (source,), to) for to in DType if to.size == source.size and to != DType.BOOL]
        for to in DType:
            inputs = [values] if not (source.is_float and to.is_integer) else [small] + [signed] * (to != DType.U64)
            cases += [("cast", (given,), (source,), to) for given in inputs]
        groups.append(cases)
    for (op, (given,), (source,), to), outputs in run(machine, groups, (1, machine.lanes // 2, machine.lanes)):
        expected = given.view(torch_dtype(to)) if op == "bitcast" else given.to(torch_dtype(to))
        if op == "cast" and to is DType.F8E4M3 and source is not to:
            expected = given.float().clamp(-448, 448).to(expected.dtype)  # older versions of PyTorch overflow to NaN
        if op == "cast" and source.is_float and to is DType.U32:
            expected = given.long().to(expected.dtype)
        for got in outputs:
            assert_same(got, expected, f"{op} of {source} to {to}")


@every_machine
def test_narrow_floats_convert_exactly(machine):
    groups = []
    for dtype in (DType.F16, DType.BF16, DType.F8E4M3, DType.F8E5M2):
        every = (
            torch.arange(256**dtype.size).to(torch.int16 if dtype.size == 2 else torch.int8).view(torch_dtype(dtype))
        )
        exact = every.float()
        halfway = ((exact.double() + exact.roll(-1).double()) / 2).float()
        near = torch.cat([exact, halfway, halfway.nextafter(exact), halfway.nextafter(exact.roll(-1)), exact * 1.0003])
        groups += [[("cast", (every,), (dtype,), DType.F32)], [("cast", (near,), (DType.F32,), dtype)]]
    for (_, (given,), _, to), outputs in run(machine, groups, (1, machine.lanes)):
        for got in outputs:
            assert_same(got, (given.clamp(-448, 448) if to is DType.F8E4M3 else given).to(torch_dtype(to)), to)


@every_machine
def test_elementary_functions_keep_their_bounds(machine):
    every_size = torch.arange(-(2**31), 2**31, 2**16 + 1).int().view(torch.float32)
    zeros = (torch.arange(-20_000, 100_000, 7, dtype=torch.float64) * math.pi / 2).float()
    ranges = [torch.linspace(-end, end, 30_001) for end in (1.5, 10, 160)]
    x = padded(torch.cat([every_size, zeros, *ranges, samples(DType.F32)]))
    cases = [(op, (x,), (DType.F32,), DType.F32) for op in ULPS]
    for (op, *_), (scalar, vector) in run(machine, [cases], (1, machine.lanes)):
        assert_same(vector, scalar, f"{op} as a vector")
        exact = getattr(torch, op)(x.double())
        ordinary = exact.float().isfinite() & (exact != 0)
        assert_same(vector[~ordinary], exact.float()[~ordinary], op)
        unit = torch.exp2(exact.abs().log2().floor().clamp(min=-126) - 23)
        errors = ((vector - exact).abs() / unit)[ordinary]
        assert errors.max() <= ULPS[op], f"{op} at {x[ordinary][errors.argmax()]}"
        if op in ("tanh", "erf", "sin", "cos"):
            assert vector[ordinary].abs().max() == 1

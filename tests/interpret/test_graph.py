"""The graph interpreter, against PyTorch and on graphs that are wrong on purpose."""

from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

from castiron.errors import InternalError
from castiron.interpret.graph import run_graph
from castiron.interpret.operations import compute
from castiron.ir.builder import Builder, load
from castiron.ir.dtype import DType
from castiron.ir.graph import (
    Binding,
    Call,
    Check,
    Constant,
    Contract,
    Empty,
    Node,
    Origin,
    Result,
    Scan,
    Size,
    Sort,
    Stored,
    Template,
)
from castiron.ir.index import Symbol
from castiron.ir.layout import axes
from castiron.ir.operators import Host, Region
from castiron.ir.scalar import OPERATIONS, Ensure, Load, const, guard, holds, position
from castiron.ir.text import show
from castiron.ir.verify import verify_graph
from helpers.handmade import graph_of, tensor_input

F32, I64 = DType.F32, DType.I64


def run(builder, outputs, args, **more):
    graph = graph_of(builder, outputs, len(args), **more)
    verify_graph(graph)
    assert show(graph).count("\n") > len(graph.nodes)
    return run_graph(graph, args)


def test_maps_reductions_scans_and_sorts():
    b = Builder()
    x = tensor_input(b, 0, (4, 5), strides=(1, 4))
    element = load(x, axes((4, 5)))
    outputs = [
        b.map((5, 4), lambda i: load(x, (i[1], i[0])) * 2 + position(i[0]).to(F32)),
        b.reduce("max", (5,), (4,), lambda i, r: load(x, (r[0], i[0]))),
        b.reduce("add", (), (4, 3), lambda i, r: load(x, (r[0], 0))),
        b.add(Scan((4, 5), F32, "cpu", "add", element)),
        b.add(Sort((4, 5), I64, "cpu", element, descending=True, positions=True)),
        b.add(Constant((2,), DType.I16, "cpu", bytes([1, 0, 0, 1]))),
    ]
    t = torch.randn(5, 4).t()
    expected = [t.t() * 2 + torch.arange(5)[:, None], t.amax(0), t[:, 0].sum() * 3, t.cumsum(1)]
    expected += [t.argsort(descending=True), torch.tensor([1, 256], dtype=torch.int16)]
    assert_close(run(b, outputs, [t]), expected)


def test_a_contraction_with_a_guarded_operand_is_a_padded_convolution():
    b = Builder()
    x, w = tensor_input(b, 0, (3, 9)), tensor_input(b, 1, (4, 3, 3))
    o, p, c, k = axes((4, 9, 3, 3))
    left = guard(holds(p + k - 1, 9 - p - k), load(x, (c, p + k - 1)), 0.0)
    node = b.add(Contract((4, 9), F32, "cpu", (3, 3), left, load(w, (o, c, k))))
    args = [torch.randn(3, 9), torch.randn(4, 3, 3)]
    assert_close(run(b, [node], args), [torch.conv1d(*args, padding=1)])


@pytest.mark.parametrize("size", [0, 1, 7])
def test_symbolic_sizes(size):
    b, s = Builder(), Symbol("s")
    x = tensor_input(b, 0, (s, 2))
    outputs = [b.reduce("add", (2,), (s,), lambda i, r: load(x, (r[0], i[0])))]
    outputs.append(b.map((2 * s,), lambda i: load(x, (i[0] % s, i[0] // s))))
    t = torch.randn(size, 2)
    assert_close(run(b, outputs, [t], bindings=(Binding(s, 0, "size"),)), [t.sum(0), t.t().flatten()])


def test_an_unguarded_load_past_the_end_is_an_internal_error():
    b = Builder()
    x = tensor_input(b, 0, (4,))
    with pytest.raises(InternalError, match="4 for dimension 0"):
        run(b, [b.map((4,), lambda i: load(x, (i[0] + 1,)))], [torch.ones(4)])


def test_checks_count_only_where_they_are_reached():
    b = Builder()
    b.origin = Origin("aten.index", "model.py", 7, "x[i]")
    x, index = tensor_input(b, 0, (3,)), tensor_input(b, 1, (2,), I64)

    def element(i):
        at = load(index, i)
        return guard(at >= 0, Ensure(at.ne(1), Load(x, (at,)), "not one"), -1.0)

    node, t = b.map((2,), element), torch.tensor([5.0, 6.0, 7.0])
    assert run(b, [node], [t, torch.tensor([-9, 2])])[0].tolist() == [-1, 7]
    with pytest.raises(IndexError, match="model.py:7"):
        run(b, [node], [t, torch.tensor([0, 3])])
    with pytest.raises(RuntimeError, match="not one"):
        run(b, [node], [t, torch.tensor([0, 1])])


@pytest.mark.parametrize("op, expected", [(None, [3, 10, 2]), ("add", [14, 10, 12]), ("min", [1, 10, 2])])
def test_updates_apply_in_order_and_under_their_mask(op, expected):
    b = Builder()
    x, index = tensor_input(b, 0, (3,), I64), tensor_input(b, 1, (4,), I64)
    node = b.update(x, (4,), lambda i: [load(index, i)], lambda i: position(i[0] + 1), op, lambda i: load(index, i) < 3)
    t = torch.full((3,), 10)
    old, new = run(b, [x, node], [t, torch.tensor([0, 2, 0, 99])], writes=((x, node),))
    assert (old.tolist(), new.tolist(), t.tolist()) == ([10] * 3, expected, expected)


def test_elements_that_were_never_written_are_poison():
    b = Builder()
    node = b.update(b.add(Empty((3,), F32, "cpu")), (2,), lambda i: i, lambda i: const(1, F32))
    assert run(b, [node], [])[0].isnan().tolist() == [False, False, True]


def test_sizes_from_data_and_checks():
    b, u = Builder(), Symbol("u")
    b.add(Size((), I64, "cpu", u, tensor_input(b, 0, (), I64)))
    b.add(Check((), I64, "cpu", 3 - u, "too many"))
    node = b.map((u,), lambda i: position(i[0]))
    assert run(b, [node], [torch.tensor(3)])[0].tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="too many"):
        run(b, [node], [torch.tensor(4)])


def test_a_call_gets_and_must_give_the_stated_strides():
    b = Builder()
    x = tensor_input(b, 0, (2, 3))
    call = b.add(Call((), F32, "cpu", Host("sin", "fallback", lambda t: [t.sin()]), (Stored(x, (1, 2)),), (), 1))
    t = torch.randn(2, 3)
    assert_close(run(b, [b.add(Result((2, 3), F32, "cpu", call, 0, (1, 2)))], [t]), [t.sin()])
    with pytest.raises(InternalError, match="strides"):
        run(b, [b.add(Result((2, 3), F32, "cpu", call, 0, (3, 1)))], [t])


@pytest.mark.parametrize("start, end", [(3, 192), (500, 500)])
def test_a_loop(start, end):
    test, body, b, u = Builder(), Builder(), Builder(), Symbol("u")
    x = tensor_input(test, 0, (), I64)
    test.add(Size((), I64, "cpu", u, test.map((), lambda i: (load(x, i) < 100).to(I64))))
    y = tensor_input(body, 0, (), I64)
    bodies = graph_of(test, [], 1, returns=(u,)), graph_of(body, [body.map((), lambda i: load(y, i) * 2)], 1)
    call = b.add(Call((), I64, "cpu", Region("loop", bodies), (Stored(tensor_input(b, 0, (), I64), ()),), (), 1))
    assert run(b, [b.add(Result((), I64, "cpu", call, 0, ()))], [torch.tensor(start)])[0] == end


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Template):
    matrix: Node

    @property
    def scalars(self):
        return (Load(self.matrix, (0, 0)),)

    def decompose(self, builder):
        return builder.reduce("add", (), self.matrix.shape[:1], lambda _, r: load(self.matrix, r * 2))


def test_a_template_supplies_its_meaning_and_every_node_can_be_observed():
    b = Builder()
    node = b.add(Trace((), F32, "cpu", tensor_input(b, 0, (3, 3))))
    t, seen = torch.randn(3, 3), {}
    run_graph(graph_of(b, [node], 1), [t], seen.__setitem__)
    assert_close(list(seen.values()), [t, t.trace()])


def test_every_operation_has_a_meaning_for_every_dtype_that_it_takes():
    for op, signature in OPERATIONS.items():
        for kind in signature.accepts:
            dtype = {"f": F32, "i": DType.I32, "b": DType.BOOL}[kind]
            operand = torch.tensor([0, 1]).to(getattr(torch, dtype.label))
            result = compute(op, [operand] * signature.arity, dtype)
            assert result.dtype == (torch.bool if signature.compares else operand.dtype), op


@pytest.mark.parametrize(
    "op, a, b, expected",
    [
        ("quotient", [-7, 7, -(2**31)], [2, 0, -1], [-3, 0, -(2**31)]),
        ("remainder", [-7, 7, -(2**31)], [2, 0, -1], [-1, 0, 0]),
        ("shl", [1, 1, 1], [31, 32, -1], [-(2**31), 0, 0]),
        ("shr", [-8, -8, 8], [1, 40, -1], [-4, -1, 0]),
        ("mulhi", [-1, 2**30], [-1, 8], [-2, 2]),
    ],
)
def test_integer_operations_at_their_edges(op, a, b, expected):
    assert compute(op, [torch.tensor(x, dtype=torch.int32) for x in (a, b)], DType.I32).tolist() == expected

"""Shorthands for tests that build IR by hand."""

from castiron.ir.dtype import DType
from castiron.ir.graph import Graph, Input, Stored, Window
from castiron.ir.index import Var
from castiron.ir.kernel import Kernel, Read, Write, statements
from castiron.ir.layout import dense_strides


def tensor_input(builder, argument, shape, dtype=DType.F32, strides=None):
    return builder.add(Input(shape, dtype, "cpu", argument, strides or dense_strides(shape)))


def graph_of(builder, outputs, arguments, bindings=(), returns=None, writes=()):
    """A graph that returns each of the outputs, contiguous."""
    stored = tuple(Stored(node, dense_strides(node.shape)) for node in outputs)
    windows = tuple(Window(n, x.node.dtype, x.node.shape, x.strides) for n, x in enumerate(stored))
    return builder.finish(Graph((), arguments, bindings, stored, returns or windows, writes))


def kernel_of(task: Var, lanes, *body, sizes=(), **more):
    """A kernel with the arguments and scratch that its body uses."""
    memory = dict.fromkeys(s.memory for s in statements(body) if isinstance(s, Read | Write))
    arguments = tuple(x for x in memory if hasattr(x, "slot"))
    return Kernel("test", arguments, sizes, task, lanes, body, tuple(x for x in memory if x not in arguments), **more)

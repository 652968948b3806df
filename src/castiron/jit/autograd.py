"""Adapts a Program's inputs and outputs to what autograd assumes about aliasing, version counters and strides."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from castiron.compat.aot_wrapper import Boxed
from castiron.ir.builder import symbols_in
from castiron.ir.index import Atom, evaluate, nonnegative, product
from castiron.ir.layout import is_dense, same_strides
from castiron.ir.program import Program, View
from castiron.jit.gradients import with_any_gradients
from castiron.jit.output_aliases import share_version_counter

Kind = tuple[torch.dtype, bool, bool]  # the dtype, then the conjugate and negative bits
AutogradAdapter = Callable[[Program, Boxed], Boxed]


def autograd_adapter(gm: GraphModule, role: str, is_nonlinear: bool = False) -> AutogradAdapter:
    """The picklable wrapper between autograd and a graph's program. For `is_nonlinear`, see `double_backward`."""
    if role == "backward":
        nodes = gm.graph.find_nodes(op="placeholder")
        kinds = [_kind_of(x) if isinstance(x := node.meta.get("val"), torch.Tensor) else None for node in nodes]
        incoming = [n for n, node in enumerate(nodes) if node.name.startswith("tangents")]
        return functools.partial(_as_backward, kinds, incoming, is_nonlinear)
    if role == "forward":
        firsts: dict[int, int] = {}
        results: Any = gm.graph.output_node().args[0]
        return functools.partial(_as_forward, [firsts.setdefault(id(node), n) for n, node in enumerate(results)])
    return _as_inference


def _as_inference(program: Program, run: Boxed) -> Boxed:
    """Equal results, such as y and y.detach(), must be two objects, or `requires_grad_` on one would reach both."""
    repeats: list[int] = []
    for buffer, views in _returns_by_buffer(program).items():
        repeats += [n for n, view in views.items() if view == _whole(program, buffer)][1:]

    def inference(args: list[Any]) -> Sequence[Any]:
        results = list(run(args))
        for n in repeats:
            results[n] = results[n].detach()
        return results

    return inference if repeats else run


def _as_forward(origins: Sequence[int], program: Program, run: Boxed) -> Boxed:
    """Outputs that alias must share a version counter, or autograd misses a write that corrupts a saved tensor.

    `origins` gives, for each output, the first output that is the same graph node. Only those may be one tensor object,
    since y.detach() has no gradient where y has.
    """
    arguments = {buffer: argument for argument, buffer in program.inputs.items()}
    groups = []
    for buffer, views in _returns_by_buffer(program).items():
        argument, first, whole = arguments.get(buffer), min(views), _whole(program, buffer)
        if set(views.values()) != {whole} or (argument is None and any(origins[n] != first for n in views)):
            others = [n for n, view in views.items() if (n != first if argument is None else view != whole)]
            groups += [(argument, first, others)] if others else []

    def forward(args: list[Any]) -> Sequence[Any]:
        given = [None if argument is None else args[argument] for argument, _, _ in groups]
        results = list(run(args))
        for owner, (_, first, others) in zip(given, groups, strict=True):
            owner = results[first] if owner is None else owner
            for n in () if owner.is_inference() else others:
                results[n] = share_version_counter(owner, results[n]) if origins[n] == n else results[origins[n]]
        return results

    return forward if groups else run


def _as_backward(
    kinds: Sequence[Kind | None], incoming: Sequence[int], is_nonlinear: bool, program: Program, run: Boxed
) -> Boxed:
    run = _with_traced_forms(program, kinds, _with_own_gradients(program, run))
    return with_any_gradients([n for n in incoming if n in program.inputs], is_nonlinear, bool(program.written), run)


def _returns_by_buffer(program: Program) -> dict[int, dict[int, View]]:
    found: dict[int, dict[int, View]] = defaultdict(dict)
    for n, view in enumerate(program.returns):
        if isinstance(view, View):
            found[view.buffer][n] = view
    return found


def _whole(program: Program, number: int) -> View:
    buffer = program.buffers[number]
    return View(number, buffer.dtype, buffer.shape, buffer.strides)


def _with_own_gradients(program: Program, run: Boxed) -> Boxed:
    """Autograd takes a dense, unshared gradient as `.grad` without copying it, so two of them must not overlap."""
    repeats: list[tuple[int, int]] = []
    copies: list[int] = []
    for views in _returns_by_buffer(program).values():
        first: dict[View, int] = {}
        for n, view in views.items():
            if view in first:
                repeats.append((n, first[view]))
            elif is_dense(view.shape, view.strides):
                copies += [n] if _may_overlap(view, first) else []
                first[view] = n

    def backward(args: list[Any]) -> Sequence[Any]:
        results = list(run(args))
        for n in copies:
            results[n] = results[n].clone()
        for n, earlier in repeats:  # autograd sees that they are one, and copies only for a leaf
            results[n] = results[earlier]
        return results

    return backward if repeats or copies else run


def _may_overlap(view: View, others: Iterable[View]) -> bool:
    def ends_before(a: View, b: View) -> bool:
        return nonnegative(b.offset * b.dtype.size - (a.offset + product(a.shape)) * a.dtype.size)

    return not all(ends_before(view, other) or ends_before(other, view) for other in others)


def _with_traced_forms(program: Program, kinds: Sequence[Kind | None], run: Boxed) -> Boxed:
    """Converts the backward's arguments to their traced dtypes and strides, which Dynamo doesn't guard.

    A gradient may be conjugated lazily, and a hook such as `save_on_cpu` may bring a tensor back with other strides.
    """
    # An operator's scratch space is traced as empty, whatever it is, and only that operator's backward reads it.
    traced = {
        n: program.buffers[buffer] for n, buffer in program.inputs.items() if 0 not in program.buffers[buffer].shape
    }
    distinct = tuple({extents for buffer in traced.values() for extents in (buffer.shape, buffer.strides)})
    symbols = symbols_in(distinct)
    bindings = [binding for binding in program.bindings if binding.symbol in symbols]

    @functools.lru_cache(256)
    def forms_at(*values: int) -> list[tuple[int, tuple[int, ...], tuple[int, ...], Any]]:
        known: dict[Atom, int] = {binding.symbol: value for binding, value in zip(bindings, values, strict=True)}
        found = {extents: tuple(evaluate(extent, known) for extent in extents) for extents in distinct}
        return [(n, found[buffer.shape], found[buffer.strides], kinds[n]) for n, buffer in traced.items()]

    def backward(args: list[Any]) -> Sequence[Any]:
        for n, shape, strides, kind in forms_at(*[binding.value_in(args) for binding in bindings]):
            if (x := args[n]).shape != shape or x.stride() != strides or _kind_of(x) != kind:
                args[n] = _in_form(x, shape, strides, kind)
        return run(args)

    return backward


def _kind_of(tensor: torch.Tensor) -> Kind:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _in_form(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], kind: Kind) -> torch.Tensor:
    dtype, conjugate, negative = kind
    if dtype.is_complex and len(strides) > tensor.ndim:  # the program takes complex numbers as pairs of reals
        shape, strides = shape[:-1], tuple(stride // 2 for stride in strides[:-1])
    if tensor.shape != shape:
        raise RuntimeError(
            f"A tensor that was saved for the backward had the shape {list(shape)}, and now has {list(tensor.shape)}."
        )
    tensor = tensor.to_dense()
    if _kind_of(tensor) == kind and same_strides(tensor.shape, tensor.stride(), strides):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides, dtype=dtype)
    copy = copy.conj() if conjugate else copy
    copy = torch.ops.aten._neg_view(copy) if negative else copy
    once = tuple(slice(None if stride else 1) for stride in strides)  # PyTorch won't write along a broadcast
    copy[once] = tensor[once]
    return copy

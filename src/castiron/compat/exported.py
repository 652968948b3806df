"""What castiron reads of a torch.export.ExportedProgram."""

import copy
import logging
import operator
import os
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from castiron.compat import symbolic
from castiron.compat.interpolate import RESIZES
from castiron.compat.operators import is_composite
from castiron.compat.tracing_workarounds import tracing_workarounds
from castiron.compat.workarounds import Workaround

# As torch.export traces. Otherwise the choice of a vendor's convolution would depend on the size of the batch.
no_backend_decompositions = _ignore_backend_decomps


@contextmanager
def quietly(*loggers: str) -> Iterator[None]:
    """Silences PyTorch's FutureWarnings about its own calls, and these loggers."""
    silence = logging.Filter("nothing")
    for name in loggers:
        logging.getLogger(name).addFilter(silence)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        for name in loggers:
            logging.getLogger(name).removeFilter(silence)


def _shape_env(program: ExportedProgram) -> Any:
    values = (leaf for node in program.graph.nodes for leaf in pytree.tree_leaves(node.meta.get("val")))
    return next((x.fake_mode.shape_env for x in values if isinstance(x, FakeTensor)), None)


def composite_decompositions() -> dict[Any, Any]:
    """The composite operators that torch.compile would decompose while tracing, except attention."""
    table = torch.export.default_decompositions()
    return {op: RESIZES.get(op, table[op]) for op in table if is_composite(op) and "attention" not in str(op)}


def identity(x: torch.Tensor) -> object:
    """The same for two tensors that are the same view of the same memory."""
    return x.data_ptr(), x.device, x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()


def _with_each_buffer_once(program: ExportedProgram) -> ExportedProgram:
    """PyTorch can't functionalise a write to a buffer with two names, so this copy's graph uses only the first."""
    tensors = {**program.state_dict, **program.constants}
    first: dict[object, str] = {}
    repeats = {}
    for node, name in program.graph_signature.inputs_to_buffers.items():
        if type(x := tensors[name]) is torch.Tensor and x.layout is torch.strided and x.data_ptr():
            if (kept := first.setdefault(identity(x), node)) != node:
                repeats[node] = name, kept
    if not repeats or not Workaround.BUFFER_WITH_TWO_NAMES.is_on:
        return program
    module, signature = copy.deepcopy((program.graph_module, program.graph_signature))
    for node, original in zip(module.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # copying renames one such as `input`
    nodes = {node.name: node for node in module.graph.find_nodes(op="placeholder")}
    state, constants = dict(program.state_dict), dict(program.constants)
    with module._set_replace_hook(signature.get_replace_hook()):
        for node, (name, kept) in repeats.items():
            nodes[node].replace_all_uses_with(nodes[kept])
            (state if name in state else constants)[name] = torch.empty_like(tensors[name])
            nodes[node].meta["val"] = contiguous_like(nodes[node].meta["val"])
    return program._update(module, signature, state_dict=state, constants=constants)


def assignments(program: ExportedProgram) -> Iterator[tuple[str, Any, Any]]:
    """For each `self.buffer = value`: its name, its node and the value's. torch.export makes that a copy at the end."""
    names = program.graph_signature.inputs_to_buffers
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        buffer, value = node.args[:2]
        if node.name.startswith("copy__default") and buffer.name in names:  # a traced one is called copy_
            yield names[buffer.name], buffer, value


def buffer_slots(model: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, str, torch.Tensor]]:
    """By its path, each buffer that holds a tensor: its module, its name there, and the tensor."""
    slots = ((path, each, key, x) for path, each in model.named_modules() for key, x in each._buffers.items())
    return {f"{path}.{key}".lstrip("."): (each, key, x) for path, each, key, x in slots if x is not None}


@contextmanager
def on_assigning_data(tell: Callable[[str], None]) -> Iterator[None]:
    """Reports each line outside PyTorch that sets a traced tensor's `data`. Hold `tracing_lock`."""
    plain: Any = torch.Tensor.data

    def assign(tensor: FakeTensor, value: torch.Tensor) -> None:
        caller = traceback.extract_stack(limit=2)[0]
        if not caller.filename.startswith(torch.__path__[0] + os.sep) and Workaround.EXPORT_FORGETS_DATA.is_on:
            tell(f"{caller.filename}:{caller.lineno}")
        plain.__set__(tensor, value)

    fake: Any = FakeTensor
    fake.data = property(plain.__get__, assign)
    try:
        yield
    finally:
        del fake.data


def functional_on_cpu(program: ExportedProgram, decompositions: dict[Any, Any]) -> ExportedProgram:
    """A functionalised copy whose graph may be edited. It may add to the original's `guards`."""
    if shape_env := _shape_env(program):
        for derived in [
            key for key in shape_env.var_to_range if not key.is_Symbol and Workaround.LOADED_DERIVED_SIZES.is_on
        ]:
            del shape_env.var_to_range[derived]  # torch.export.load leaves such as 2*n here, and then trips on them
        for size in (size for x in user_inputs(program) if isinstance(x, torch.Tensor) for size in x.shape):
            if isinstance(size, torch.SymInt) and Workaround.LOADED_SIZES_START_AT_ONE.is_on:
                for symbol in symbolic.expression(size).free_symbols:  # or every operator would guard against 1
                    known = shape_env.var_to_range[symbol]
                    shape_env.var_to_range[symbol] = ValueRanges(min(max(known.lower, 2), known.upper), known.upper)
        vars(shape_env).setdefault("as_exported", (len(shape_env.guards), set(shape_env.var_to_range)))
    with quietly():
        program = _with_each_buffer_once(program)
        with tracing_workarounds(program.graph_module):
            program = program.run_decompositions(decompositions)
        return program if all(tensor.is_cpu for tensor in traced_tensors(program)) else on_device(program, "cpu")


def on_device(program: ExportedProgram, device: str) -> ExportedProgram:
    """Moves the program in place, without changing the tensors that were its weights."""
    from torch.export.passes import move_to_device_pass

    program._state_dict, program._constants = copy.copy(program.state_dict), copy.copy(program.constants)
    return move_to_device_pass(program, device)


def traced_tensors(program: ExportedProgram) -> list[torch.Tensor]:
    values = (leaf for node in program.graph.nodes for leaf in pytree.tree_leaves(node.meta.get("val")))
    return [value for value in values if isinstance(value, torch.Tensor)]


def user_inputs(program: ExportedProgram) -> list[Any]:
    """For each leaf of the arguments: a fake tensor, a SymInt, or the constant that it was fixed at."""
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return [getattr(spec.arg, "value", node.meta.get("val")) for spec, node in pairs if spec.kind.name == "USER_INPUT"]


def arguments_for(program: ExportedProgram, tensors: Sequence[torch.Tensor] | None) -> Any:
    """The program's args and kwargs, with `tensors` for the non-constant leaves. With None, its example inputs."""
    given = iter(leaves(program.example_inputs) if tensors is None else tensors)

    def leaf(traced: Any) -> Any:
        if tensors is not None and not isinstance(traced, torch.Tensor | torch.SymInt):
            return traced
        value = next(given)
        if not isinstance(traced, torch.Tensor):
            return value if tensors is None else operator.index(value)
        if (value.dtype, value.ndim) != (traced.dtype, traced.ndim):
            raise TypeError(
                f"one is {value.dtype} of rank {value.ndim}, and must be {traced.dtype} of rank {traced.ndim}"
            )
        return value.detach().to(traced.device)

    return pytree.tree_unflatten([*map(leaf, user_inputs(program))], program.call_spec.in_spec)


def module_of(program: ExportedProgram, checked: bool = False) -> torch.nn.Module:
    """A module that runs the program, with its own copies of the buffers. It validates inputs only if `checked`."""
    with quietly():
        module = program.module(check_guards=checked)
    for name, buffer in list(module.named_buffers()):
        owner, _, last = name.rpartition(".")
        setattr(module.get_submodule(owner), last, buffer.clone())
    if not checked:
        module._forward_pre_hooks.clear()
        module._forward_pre_hooks_with_kwargs.clear()
    return module


def guards(program: ExportedProgram) -> list[str]:
    """The guards that tracing recorded on the inputs, as Python such as `L['x'].size()[0] % 2 == 0`."""
    shape_env = _shape_env(program)
    later = []
    if hasattr(shape_env, "as_exported"):
        count, symbols = shape_env.as_exported  # each fixed integer gets a symbol afterwards, and a guard that fixes it
        later = [guard.expr for guard in shape_env.guards[count:] if guard.expr.free_symbols & symbols]
    return [*(program._guards_code or ()), *map(PythonPrinter().doprint, later)]


def assumed_nonnegative(value: torch.SymInt, ranges: Mapping[Any, tuple[int, int]]) -> str | None:
    """A guard that the value is at least 0, if tracing assumed so and `ranges` don't imply it."""
    expression = symbolic.expression(value)
    if not expression.free_symbols <= ranges.keys() or not statically_known_true(value >= 0):
        return None
    least = bound_sympy(expression, {symbol: ValueRanges(*ranges[symbol]) for symbol in expression.free_symbols}).lower
    start, rest = expression.as_coeff_Add()
    return f"{PythonPrinter().doprint(rest)} >= {-start}" if least < 0 else None


def argument_names(program: ExportedProgram) -> list[str]:
    signature = program.module_call_graph[0].signature
    return list(signature.forward_arg_names or ()) if signature else []


def children(spec: Any) -> list[Any] | None:
    """The parts of a TreeSpec, or None for a leaf."""
    return None if spec.is_leaf() else list(spec.children())


def keys(spec: Any) -> list[Any] | None:
    """What the parts of a TreeSpec are called, if they have names."""
    context = getattr(spec.context, "_fields", spec.context) or getattr(spec.type, "__match_args__", spec.context)
    # A dataclass lists its fields first, and a defaultdict its keys last.
    is_nested = isinstance(context, list | tuple) and spec.type not in (dict, OrderedDict)
    for names in (context, *(context if is_nested else ())):
        if isinstance(names, list | tuple) and len(names) == spec.num_children:
            if all(isinstance(name, str | int) for name in names):
                return list(names)
    return None


def serialized_specs(program: ExportedProgram) -> tuple[str, str]:
    return pytree.treespec_dumps(program.call_spec.in_spec), pytree.treespec_dumps(program.call_spec.out_spec)


def leaves(tree: Any) -> list[Any]:
    return pytree.tree_leaves(tree)


flatten, unflatten = pytree.tree_flatten, pytree.tree_unflatten


def with_contiguous_tensors(tree: Any) -> Any:
    """Also separates tensors that share memory, which torch.export would take to do so in every call."""
    seen: set[torch.UntypedStorage] = set()

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided:
            return tensor
        if (tensor.untyped_storage() in seen and Workaround.SHARING_EXAMPLES.is_on) or not tensor.is_contiguous():
            return tensor.clone(memory_format=torch.contiguous_format)
        seen.add(tensor.untyped_storage())
        return tensor

    return pytree.tree_map_only(torch.Tensor, fresh, tree)


def least_sizes(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> dict[tuple[int, int], int]:
    """The `min` of each Dim, by input and dimension. An ExportedProgram says 2 for any that is less."""
    if not isinstance(dynamic_shapes, dict | tuple | list):
        return {}
    numbers = {id(leaf): n for n, leaf in enumerate(leaves((args, kwargs)))}
    least = {}

    def note(path: Any, leaf: Any, dims: Any) -> None:
        for dim, size in (
            dims.items() if isinstance(dims, dict) else enumerate(dims if isinstance(dims, tuple | list) else ())
        ):
            if isinstance(leaf, torch.Tensor) and getattr(size, "min", None):
                least[numbers[id(leaf)], dim % leaf.ndim] = size.min

    combined = _combine_args(model, args, kwargs)
    inputs = combined if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(combined.values())
    _tree_map_with_path(note, inputs, dynamic_shapes, tree_name="inputs")
    return least


def contiguous_like(fake: Any) -> torch.Tensor:
    with fake.fake_mode:
        return torch.empty(fake.shape, dtype=fake.dtype, device="cpu")


def holds_at(module: torch.fx.GraphModule, sizes: Mapping[Any, int]) -> bool:
    """Whether every tensor has the shape that the trace says, when its symbols have these values."""

    def at(value: Any) -> Any:
        if not isinstance(value, torch.SymInt):
            return value
        number = symbolic.expression(value).subs(sizes)
        return int(number) if number.is_number else None

    class Checker(torch.fx.Interpreter):
        def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
            found = super().get_attr(target, args, kwargs)  # such as a branch, or the body of a loop
            return Checker(found).run if isinstance(found, torch.fx.GraphModule) else found

        def run_node(self, node: torch.fx.Node) -> Any:
            result = super().run_node(node)
            # Not what nothing reads: the shapes of batch norm's spare results depend on the device that was traced.
            if node.users and isinstance(traced := node.meta.get("val"), torch.Tensor):
                for size, actual in zip(map(at, traced.shape), result.shape, strict=True):
                    if size is not None and isinstance(actual, int) and size != actual:
                        raise ValueError(node.name)
            return result

    def example(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return at(value)
        return torch.empty_strided([*map(at, value.shape)], [*map(at, value.stride())], dtype=value.dtype, device="cpu")

    with quietly("torch._subclasses.fake_tensor"), FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
        try:
            Checker(module).run(*(example(node.meta.get("val")) for node in module.graph.find_nodes(op="placeholder")))
        except Exception:  # each operator has its own way to refuse a shape
            return False
    return True

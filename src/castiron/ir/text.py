"""The three IRs as text for people. Nothing reads it back."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from castiron.ir import kernel as k
from castiron.ir import program as p
from castiron.ir.graph import (
    HOST,
    Binding,
    Call,
    Check,
    Constant,
    Contract,
    Graph,
    Input,
    Map,
    Node,
    Reduce,
    Result,
    Scan,
    Size,
    Sort,
    Stored,
    Update,
    Window,
    fields_of,
)
from castiron.ir.index import Index, Var, product, terms_of, total
from castiron.ir.layout import Shape, axes, dense_strides, same_strides
from castiron.ir.operators import Operator, Region
from castiron.ir.scalar import Apply, Const, Ensure, Guard, Holds, Load, Position, Scalar, walk

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}


def show(item: Graph | k.Kernel | p.Program) -> str:
    """A graph, a kernel, or a program followed by its kernels."""
    if isinstance(item, Graph):
        return "\n".join(_graph(item))
    if isinstance(item, k.Kernel):
        return "\n".join(_kernel(item))
    names: dict[k.Kernel, str] = {}
    text = "\n".join(_program(item, names))
    return "\n\n".join([text, *("\n".join(_kernel(kernel, name)) for kernel, name in names.items())])


def _commas(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return ("  " + line for line in lines)


def _on(device: str) -> str:
    return "" if device == HOST else f" on {device}"


def _comment(origin: object) -> str:
    return f"  # {' '.join(str(origin).split())}" if origin else ""


def _condition(index: Index) -> str:
    """index >= 0, with what is subtracted moved to the other side."""
    minus = total(-factor * product(monomial) for monomial, factor in terms_of(index).items() if factor < 0)
    plus = index + minus
    return f"{minus - 1} < {plus}" if terms_of(minus).get(()) == 1 and minus != 1 else f"{minus} <= {plus}"


def _layout(shape: Shape, strides: Shape | None, offset: Index = 0) -> str:
    text = "" if strides is None or same_strides(shape, strides, dense_strides(shape)) else f" strides {list(strides)}"
    return text if offset == 0 else f"{text} from {offset}"


def _operation(op: str, operands: Sequence[str], dtype: object) -> str:
    if op in _INFIX:
        return f"{operands[0]} {_INFIX[op]} {operands[1]}"
    return f"{dtype if op == 'cast' else f'bits_as_{dtype}' if op == 'bitcast' else op}({_commas(operands)})"


def _bindings(bindings: Sequence[Binding]) -> Iterator[str]:
    for b in bindings:
        yield f"{b.symbol} = arg{b.argument}" + ("" if b.kind == "value" else f".{b.kind}({b.dim})")


def _bodies(operator: Operator) -> Sequence[Any]:
    return operator.bodies if isinstance(operator, Region) else ()


# Graphs.


class _Expressions:
    """Prints the scalars of one node. A computed part that is used twice gets a name."""

    def __init__(self, names: Mapping[Node, str], roots: Sequence[Scalar]) -> None:
        self.names = names
        self.text: dict[Scalar, str] = {}
        self.bare: set[Scalar] = set()  # those that need no brackets as an operand
        self.definitions: list[str] = []
        parts = list(walk(*roots))
        uses = Counter([*roots, *(child for part in parts for child in part.children)])
        for part in parts:
            self.text[part] = self._part(part)
            if uses[part] > 1 and part.children:
                self.definitions.append(f"e{len(self.definitions)} = {self.text[part]}")
                self.text[part] = f"e{len(self.definitions) - 1}"
                self.bare.add(part)
            elif not (isinstance(part, Holds | Position) or (isinstance(part, Apply) and part.op in _INFIX)):
                self.bare.add(part)

    def __call__(self, value: Any) -> str:
        if isinstance(value, Scalar):
            return self.text[value]
        if isinstance(value, Stored):
            return self(value.node) + _layout(value.node.shape, value.strides)
        if isinstance(value, Node):
            return self.names.get(value, "?")
        return f"[{_commas(map(self, value))}]" if isinstance(value, tuple) else str(value)

    def _part(self, part: Scalar) -> str:
        match part:
            case Const():
                return str(part.value)
            case Position():
                return str(part.index)
            case Holds():
                return _condition(part.index)
            case Load():
                return self(part.node) + self(part.position)
            case Apply():
                wrap = part.op in _INFIX
                operands = [f"({self(x)})" if wrap and x not in self.bare else self(x) for x in part.operands]
                return _operation(part.op, operands, part.dtype)
            case Guard():
                return f"guard({_commas(map(self, part.children))})"
            case Ensure():
                return f"ensure({_commas(map(self, part.children))}, {part.message!r})"
        return type(part).__name__


def _over(space: Shape, first: int = 0) -> str:
    return _commas(f"{axis} < {axis.extent}" for axis in axes(space)[first:] if isinstance(axis, Var))


def show_node(node: Node, names: Mapping[Node, str]) -> str:
    text = _Expressions(names, getattr(node, "scalars", ()))
    match node:
        case Check():
            return f"check {_condition(node.condition)} else {node.message!r}"
        case Size():
            return f"{node.symbol} = read {text(node.value)}"
        case Call():
            arguments = _commas(map(text, (*node.operands, *node.sizes)))
            return f"{_commas((text(node), *node.defines))} = call {node.operator.name}({arguments})"
        case Input():
            value = f"arg{node.argument}{_layout(node.shape, node.strides)}"
        case Constant():
            value = f"constant of {len(node.data)} bytes"
        case Result():
            source = f"result {node.number}" if node.overwrites is None else f"operand {node.overwrites}"
            value = f"{source} of {text(node.call)}{_layout(node.shape, node.strides)}"
        case Map():
            value = text(node.body)
        case Reduce():
            value = f"reduce {node.op} over {_over(node.space, len(node.shape))}: {text(node.body)}"
        case Contract():
            value = f"contract over {_over(node.space, len(node.shape))}: {text(node.left)} by {text(node.right)}"
        case Scan():
            value = f"scan {node.op}: {text(node.body)}"
        case Sort():
            value = f"{'arg' * node.positions}sort{' descending' * node.descending}: {text(node.body)}"
        case Update():
            write = f"{text(node.target)} {node.op or ''}= {text(node.body)}"
            mask = "" if node.mask is None else f" if {text(node.mask)}"
            value = f"update {text(node.base)} over {_over(node.extents) or '()'}: {write}{mask}"
        case _:
            fields = (f"{name}={text(x)}" for name, x in list(fields_of(node).items())[3:])
            value = f"{type(node).__name__.lower()} {_commas(fields)}".rstrip()
    where = f" where {'; '.join(text.definitions)}" if text.definitions else ""
    return f"{text(node)}: {node.dtype}{list(node.shape)}{_on(node.device)} = {value}{where}"


def node_names(graph: Graph) -> dict[Node, str]:
    return {node: f"n{number}" for number, node in enumerate(graph.nodes)}


def _graph(graph: Graph) -> Iterator[str]:
    names = node_names(graph)
    text = _Expressions(names, ())

    def returned(item: Window | Index | None) -> str:
        if not isinstance(item, Window):
            return str(item)
        if not isinstance(item.base, int):
            base = f"arg{item.base.argument}"
        else:
            base, stored = f"out{item.base}", graph.outputs[item.base]
            if item == Window(item.base, stored.node.dtype, stored.node.shape, stored.strides or ()):
                return base
        return f"{base} as {item.dtype}{list(item.shape)}{_layout(item.shape, item.strides, item.offset)}"

    yield f"graph of {graph.arguments} arguments:"
    yield from _indented(_bindings(graph.bindings))
    for node in graph.nodes:
        yield f"  {show_node(node, names)}{_comment(graph.origins.get(node))}"
        for body in _bodies(node.operator) if isinstance(node, Call) else ():
            yield from _indented(_indented(_graph(body)))
    yield from (f"  out{number} = {text(output)}" for number, output in enumerate(graph.outputs))
    yield from (f"  write {text(value)} to arg{target.argument}" for target, value in graph.writes)
    yield f"  return {_commas(map(returned, graph.returns))}"


# Kernels.


def _value(value: k.Value | Index) -> str:
    return str(value.value if isinstance(value, Const) else value)


def _typed(register: k.Register) -> str:
    return f"{register}: {register.dtype}{list(register.lanes) or ''}"


def _mask(mask: k.Mask, prefix: str = " if ") -> str:
    parts = [*map(_condition, mask.bounds), *([str(mask.flag)] if mask.flag else [])]
    return prefix + " and ".join(parts) if parts else "" if prefix else "True"


def show_statement(s: k.Statement) -> str:
    """One line, which leaves out the body of a loop or a condition."""
    match s:
        case k.Compute():
            return f"{_typed(s.result)} = {_operation(s.op, [_value(x) for x in s.operands], s.result.dtype)}"
        case k.Number():
            return f"{_typed(s.result)} = {s.index}"
        case k.Test():
            return f"{_typed(s.result)} = {_mask(s.mask, '')}"
        case k.Bind():
            return f"let {s.var} < {s.var.extent} = {s.value}"
        case k.Read():
            return f"{_typed(s.result)} = {s.memory}[{s.offset}]{_mask(s.mask)}"
        case k.Write():
            manner = "atomic " * s.atomic + "streaming " * s.streaming
            manner = f"{_typed(s.result)} = before {manner}" if isinstance(s, k.FetchAdd) else manner
            return f"{manner}{s.memory}[{s.offset}] {s.op or ''}= {_value(s.value)}{_mask(s.mask)}"
        case k.Stage():
            return f"staged {_typed(s.result)}" + ("" if s.value is None else f" = {_value(s.value)}")
        case k.Limit():
            return f"limit {s.lane} to {s.count} from {s.start}"
        case k.Declare():
            return f"var {_typed(s.result)} = {_value(s.value)}"
        case k.Assign():
            return f"{s.register} := {_value(s.value)}"
        case k.Fold():
            return f"{_typed(s.result)} = {'scan' if s.running else 'fold'} {s.op} {s.value} along {s.lane}"
        case k.Transpose():
            return f"{_commas(s.results)} = transpose({_commas(s.values)})"
        case k.AmxDot():
            sums, left, right = (f"{x.memory}[{x.offset}, pitch {x.pitch}]" for x in (s.sums, s.left, s.right))
            return f"{sums} = amx_dot({left}, {right}) of {s.k} words and {s.columns} columns, adding{_mask(s.adds)}"
        case k.Deinterleave():
            return f"{_commas(map(_typed, s.results))} = deinterleave {s.value} along {s.lane}{' in runs' * s.in_runs}"
        case k.Dot():
            how = " in tf32" * (not s.exact) + (" on words of {} and {}".format(*s.packed) if s.packed else "")
            how += f" in tiles of {s.micro.rows}x{s.micro.columns}" if s.micro else ""
            return (
                f"{_typed(s.result)} = {s.total}{_mask(s.accumulates)} + dot({s.left}, {s.right}) along {s.lane}{how}"
            )
        case k.For():
            return f"for {s.var} in {s.start}..{s.stop}{f' with {s.stages} stages' * (s.stages != 1)}:"
        case k.If():
            return f"if {_mask(s.mask, '')}:"
        case k.Choose():
            return f"{s.result} = {list(s.options)}[{s.index}]"
        case k.Prefetch():
            return f"prefetch {'far ' * s.far}{s.memory}[{s.offset}]"
        case k.Fail():
            return f"fail {s.code}{_mask(s.mask)}"
    return type(s).__name__.lower()


def _block(body: Iterable[k.Statement]) -> Iterator[str]:
    for statement in body:
        yield show_statement(statement)
        if isinstance(statement, k.For | k.If):
            yield from _indented(_block(statement.body))


def _kernel(kernel: k.Kernel, name: str | None = None) -> Iterator[str]:
    arguments = (f"{x}: {'aligned ' * x.aligned}{x.dtype}" for x in kernel.arguments)
    yield f"kernel {name or kernel.name}({_commas((*arguments, *kernel.sizes))}){' wide' * kernel.wide}:"
    lanes = "".join(f", lane {lane} < {lane.extent}" for lane in kernel.lanes)
    yield f"  task {kernel.task} < {kernel.task.extent}{lanes}"
    yield from (f"  scratch {scratch}: {scratch.dtype}[{scratch.size}]" for scratch in kernel.scratch)
    yield from _indented(_block(kernel.body))


# Programs.


def _program(program: p.Program, kernels: dict[k.Kernel, str]) -> Iterator[str]:
    def declared(number: int) -> str:
        buffer = program.buffers[number]
        return (
            f"m{number}: {buffer.dtype}{list(buffer.shape)}{_layout(buffer.shape, buffer.strides)}{_on(buffer.device)}"
        )

    def seen(view: p.View | Index | None) -> str:
        if not isinstance(view, p.View):
            return str(view)
        buffer = program.buffers[view.buffer]
        if view == p.View(view.buffer, buffer.dtype, buffer.shape, buffer.strides):
            return f"m{view.buffer}"
        return f"m{view.buffer} as {view.dtype}{list(view.shape)}{_layout(view.shape, view.strides, view.offset)}"

    def lines(step: p.Step) -> Iterator[str]:
        match step:
            case p.Allocate():
                yield f"allocate {declared(step.buffer)}"
                for number, part in enumerate(program.buffers):
                    if part.within and part.within[0] == step.buffer:
                        yield f"  {declared(number)} at byte {part.within[1]}"
            case p.Release():
                yield f"release m{step.buffer}"
            case p.Launch(variants=()):
                operators = _commas(dict.fromkeys(origin.operator for origin in step.origins))
                yield f"launch ({_commas(f'm{number}' for number in step.buffers)}){_comment(operators)}"
            case p.Launch():
                for n, variant in enumerate(step.variants):
                    name = kernels.setdefault(variant.kernel, f"{variant.kernel.name}.{len(kernels)}")
                    arguments = _commas((*(f"m{number}" for number in step.buffers), *variant.sizes))
                    yield f"{'  else' if n else 'launch'} {name}({arguments}){_mask(k.Mask(variant.when))}"
            case p.Invoke():
                results = _commas((*("_" if x is None else declared(x) for x in step.results), *step.defines))
                arguments = _commas(map(seen, (*step.operands, *step.sizes)))
                yield f"{results or '_'} = call {step.operator.name}({arguments}){_comment(step.origin)}"
                for body in _bodies(step.operator):
                    yield from _indented(_program(body, kernels))
            case p.ReadBack():
                yield f"{_commas(step.symbols)} = read {_commas(map(seen, step.views))}"
            case p.Require():
                yield f"require {_condition(step.condition)} else {step.failure.message!r}"

    yield f"program of {program.arguments} arguments:"
    yield from _indented(_bindings(program.bindings))
    for argument, number in program.inputs.items():
        yield f"  {declared(number)} = arg{argument}{' (written)' * (argument in program.written)}"
    yield from (f"  {declared(number)} = constant" for number in program.constants)
    for step in program.steps:
        yield from _indented(lines(step))
    yield f"  return {_commas(map(seen, program.returns))}"

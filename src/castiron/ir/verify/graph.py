"""The rules of a Graph."""

from collections.abc import Sequence

from castiron.ir.builder import defined_symbols
from castiron.ir.dtype import DType
from castiron.ir.graph import (
    Call,
    Check,
    Computed,
    Constant,
    Graph,
    Input,
    Map,
    Node,
    Reduce,
    Result,
    Scan,
    Size,
    Sort,
    Update,
    Window,
)
from castiron.ir.index import Atom, Index, Var
from castiron.ir.layout import axes
from castiron.ir.operators import Region
from castiron.ir.scalar import Apply, Ensure, Guard, Holds, Load, Position, Scalar, result_dtype, walk
from castiron.ir.text import node_names, show_node
from castiron.ir.verify.rules import (
    COMBINERS,
    bound_symbols,
    inside,
    require,
    require_combiner,
    require_defined,
    require_layout,
    require_region,
)


def verify_graph(graph: Graph) -> None:
    known = bound_symbols(graph.bindings, graph.arguments)
    seen: set[Node] = set()
    with inside(lambda: f"`{show_node(node, node_names(graph))}`, from {graph.origins.get(node, 'no operator')}"):
        for node in graph.nodes:
            require(node not in seen, "a node is listed twice")
            require(seen.issuperset(node.sources), "a node must come after its sources")
            require_layout(node.shape, graph.layouts.get(node), known)
            if isinstance(node, Computed):
                _computed(node, known)
            else:
                _other(node, known, graph.arguments)
            known.update(defined_symbols(node))
            seen.add(node)
    require(seen.issuperset(graph.effects), "an effect is not among the nodes")
    for output in graph.outputs:
        require(output.node in seen, "an output is not among the nodes")
        require_layout(output.node.shape, output.strides, known)
    require(len(dict(graph.writes)) == len(graph.writes), "an input is written twice")
    for target, value in graph.writes:
        require(isinstance(target, Input) and seen.issuperset((target, value)), "a write is not between two nodes")
        require((target.shape, target.dtype) == (value.shape, value.dtype), f"{value} can't be written to {target}")
    for item in graph.returns:
        if isinstance(item, Window):
            require_layout(item.shape, item.strides, known)
            require_defined([item.offset], known)
            require(isinstance(item.base, Input) or 0 <= item.base < len(graph.outputs), "a return has no base")
        elif item is not None:
            require_defined([item], known)


def _position(position: Sequence[Index | Scalar], node: Node, known: set[Atom]) -> None:
    require(len(position) == len(node.shape), f"a position in {node} has {len(position)} coordinates")
    require_defined((index for index in position if not isinstance(index, Scalar)), known)
    require(all(index.dtype is DType.I64 for index in position if isinstance(index, Scalar)), "a position isn't int64")


def _scalar(part: Scalar, known: set[Atom]) -> None:
    dtypes = tuple(child.dtype for child in part.children)
    match part:
        case Apply():
            require(result_dtype(part.op, dtypes, part.dtype) is part.dtype, f"{part.op} doesn't give {part.dtype}")
        case Load():
            require(not isinstance(part.node, Call | Size | Check), f"{part.node} has no elements to load")
            _position(part.position, part.node, known)
        case Position() | Holds():
            require_defined([part.index], known)
        case Guard():
            result_dtype("select", dtypes)
        case Ensure():
            require(part.condition.dtype is DType.BOOL, "a condition isn't bool")


def _computed(node: Computed, known: set[Atom]) -> None:
    require_layout(node.space, None, known)
    known = known | {axis for axis in axes(node.space) if isinstance(axis, Var)}
    for part in walk(*node.scalars):
        _scalar(part, known)
    if isinstance(node, Map | Reduce | Scan | Sort | Update):
        dtype = DType.I64 if isinstance(node, Sort) and node.positions else node.body.dtype
        require(dtype is node.dtype, f"the body gives {dtype}")
    if isinstance(node, Scan | Sort):
        require(node.shape, "there is no last dimension")
    if isinstance(node, Reduce | Scan):
        require_combiner(node.op, node.dtype, (*COMBINERS, "logaddexp") if isinstance(node, Scan) else COMBINERS)
        require(not node.dtype.storage_only, f"there is no arithmetic in {node.dtype}")
    if isinstance(node, Update):
        require((node.base.shape, node.base.dtype) == (node.shape, node.dtype), f"the base is {node.base}")
        require(node.mask is None or node.mask.dtype is DType.BOOL, "a mask isn't bool")
        require_combiner(node.op, node.dtype, (*COMBINERS, None))
        _position(node.target, node.base, known)


def _other(node: Node, known: set[Atom], arguments: int) -> None:
    match node:
        case Input():
            require(0 <= node.argument < arguments, "there is no such argument")
            require_layout(node.shape, node.strides, known)
        case Constant():
            require(len(node.data) == node.numel * node.dtype.size, "the data doesn't fit the shape")
        case Result():
            require_layout(node.shape, node.strides, known)
            if node.overwrites is None:
                require(0 <= node.number < node.call.results, "the call has no such result")
            else:
                require(0 <= node.overwrites < len(node.call.operands), "the call has no such operand")
        case Size():
            require(node.value.shape == () and node.value.dtype is DType.I64, "a size is read from one int64")
        case Check():
            require_defined([node.condition], known)
        case Call():
            require_defined(node.sizes, known)
            for operand in node.operands:
                require_layout(operand.node.shape, operand.strides, known)
            if isinstance(node.operator, Region):
                require_region(node.operator, len(node.operands) + len(node.sizes), node.results + len(node.defines))
                for body in node.operator.bodies:
                    require(not body.writes, "a body writes its inputs")
                    verify_graph(body)

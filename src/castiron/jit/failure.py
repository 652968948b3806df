"""Turns an internal failure into an error that names the stage and the user's line, and saves a reproducer."""

import contextlib
import operator
import os
import pprint
import re
import tempfile
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from castiron.compat import symbolic
from castiron.errors import CastironError, InternalError
from castiron.frontend.origins import origin_of
from castiron.ir.graph import Graph, Node, Origin
from castiron.options import Options

_STAGES = {
    "castiron.frontend": "lowering",
    "castiron.passes": "simplifying",
    "castiron.schedule": "scheduling",
    "castiron.kernels": "generating kernels for",
    "castiron.plan": "planning",
    "castiron.tune": "tuning",
    "castiron.targets": "building the kernels of",
    "castiron.runtime": "loading",
    "castiron.jit.partition": "partitioning",
    "castiron.jit.joint_passes": "partitioning",
}

_SCRIPT = '''"""Compiles a graph on which castiron failed. It holds operators and shapes, and no tensor's values."""

from math import inf, nan
from types import SimpleNamespace

import torch
from torch import device

from castiron.compat.retracing import retrace
from castiron.jit.aten import compile_aten
from castiron.options import Options

{graph}
symbols = {symbols!r}
inputs = {inputs}
compile_aten(retrace(graph, symbols, inputs), [], {options!r}).load(None)
'''


def graph_source(gm: GraphModule, name: str) -> str:
    """Python that binds `name` to a function that does what the graph does."""
    before, attributes = "", []
    for node in gm.graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(gm)
        if isinstance(value, GraphModule):
            before += graph_source(value, spelled := f"{name}_{node.name}")
        elif isinstance(value, torch.Tensor):
            spelled = f"torch.zeros({tuple(value.shape)}, dtype={value.dtype}, device={str(value.device)!r})"
        else:
            spelled = "None"
        attributes.append(f"{node.target!r}: {spelled}")
    code = gm.graph.python_code("self").src.strip()
    owner = f"SimpleNamespace(**{{{', '.join(attributes)}}})"
    return f"{before}\n{code}\n\n\n{name} = lambda *args, f=forward, self={owner}: f(self, *args)\n"


def _described(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return *([str(n) for n in part] for part in (value.shape, value.stride())), str(value.dtype), str(value.device)
    return str(value)


def save_reproducer(gm: GraphModule, options: Options) -> str:
    values = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]
    sizes = [n for x in values for n in ((*x.shape, *x.stride()) if isinstance(x, torch.Tensor) else (x,))]
    hints = {str(n): symbolic.hint(n) or 2 for n in sizes if isinstance(n, torch.SymInt)}
    inputs = pprint.pformat([_described(value) for value in values], width=120)
    symbols = {name: hints.get(name, 2) for name in re.findall(r"\b[su]\d+\b", inputs)}
    script = _SCRIPT.format(graph=graph_source(gm, "graph"), symbols=symbols, inputs=inputs, options=options)
    descriptor, path = tempfile.mkstemp(".py", "castiron_failure_")
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(script)
    return path


def _origin_among(variables: list[dict[str, Any]]) -> Origin | None:
    """Finds the user's line among the locals of the traceback's frames, so that no stage has to track it."""
    known = [v.origins for frame in variables for v in frame.values() if isinstance(v, Graph)]
    for value in (value for frame in reversed(variables) for value in frame.values()):
        origin = origin_of(value) if isinstance(value, torch.fx.Node) else value
        if isinstance(value, Node):
            origin = next((origins[value] for origins in known if value in origins), None)
        if isinstance(origin, Origin) and origin.file:
            return origin
    return None


def _message(error: Exception, gm: GraphModule, role: str, options: Options) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frames = [frame for frame in frames if frame.f_globals.get("__name__", "").startswith("castiron.")]
    modules = [frame.f_globals["__name__"] for frame in reversed(frames)]
    stage = next((stage for name in modules for start, stage in _STAGES.items() if name.startswith(start)), "compiling")
    message = f"castiron failed while {stage} the {role} graph: {type(error).__name__}: {error}\n"
    if origin := _origin_among([frame.f_locals for frame in frames]):
        message += f"It was at {origin}\n"
    elif origin := next((origin for origin in map(origin_of, gm.graph.nodes) if origin.file), None):
        message += f"The graph begins with {origin}\n"
    with contextlib.suppress(Exception):  # nothing may hide the first error
        return f"{message}This is a bug in castiron. This script reproduces it: {save_reproducer(gm, options)}"
    return f"{message}This is a bug in castiron."


@contextlib.contextmanager
def explaining_failures(gm: GraphModule, role: str, options: Options) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:
        if isinstance(error, CastironError) and not isinstance(error, InternalError):
            raise
        raise InternalError(_message(error, gm, role, options)) from error

"""Scans the source behind an ExportedProgram for lines that may branch differently when a size is 1.

Tracing assumes a larger size and keeps no record, so the scan is conservative: any condition that might involve a size
counts, and so does source that can't be read.
"""

import ast
import linecache
import sys
from collections.abc import Iterator

import torch
from torch.export import ExportedProgram

from castiron.compat.dynamo import all_calls
from castiron.frontend.origins import users_frames

_Function = ast.FunctionDef | ast.Lambda
_TRUSTED = {*sys.stdlib_module_names, "torch", "numpy", "einops"}
_ABOUT_NO_SIZE = ("ndim", "dim", "dtype", "device", "is_cuda", "requires_grad", "training")


def _root(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_size_independent(test: ast.expr) -> bool:
    """Whether it surely doesn't depend on a size."""
    match test:
        case ast.Constant() | ast.Compare(_, [ast.Is() | ast.IsNot()]) | ast.Call(ast.Name("isinstance" | "hasattr")):
            return True
        case ast.Call(ast.Attribute(_, "dim")):
            return True
        case ast.Attribute(_, name):
            return name in _ABOUT_NO_SIZE or _root(test) in ("self", "torch")
        case ast.BoolOp() | ast.UnaryOp() | ast.BinOp() | ast.Compare() | ast.Tuple():
            return all(_is_size_independent(part) for part in ast.iter_child_nodes(test) if isinstance(part, ast.expr))
    return False


def _tests(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.Assert(test) | ast.Match(test):
            return [test]
        case ast.BoolOp(_, parts):
            return parts[:-1]
        case ast.comprehension(_, _, tests):
            return tests
        case ast.Call(ast.Name("bool" | "int" | "float"), [ast.Compare() as test]):
            return [test]
        case ast.Subscript(ast.Tuple() | ast.List() | ast.Dict(), test):
            return [test]
    return []


class _Source:
    def __init__(self, file: str) -> None:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
        self.functions = [node for node in nodes if isinstance(node, _Function)]
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        self._foreign = {
            name.asname or name.name.partition(".")[0]
            for node in imports
            for name in node.names
            if getattr(node, "level", 0) or (getattr(node, "module", name.name)).partition(".")[0] not in _TRUSTED
        }
        self._seen: set[ast.AST] = set()

    def questions(self, line: int) -> Iterator[int]:
        """Suspect lines in the function around `line`, and in the functions of this file that it calls."""
        around = [x for x in self.functions if x.lineno <= line <= (x.end_lineno or 0)]
        pending = sorted(around, key=lambda function: function.lineno)[-1:]
        for function in pending:
            if function in self._seen:
                continue
            self._seen.add(function)
            for node in ast.walk(function):
                yield from (test.lineno for test in _tests(node) if not _is_size_independent(test))
                if isinstance(node, ast.Call) and _root(node.func) in self._foreign:
                    yield node.lineno
                elif isinstance(node, ast.Name | ast.Attribute) and (name := _name(node)) not in (
                    "forward",
                    "__init__",
                ):
                    pending += (x for x in self.functions if getattr(x, "name", None) == name)


def _name(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr


def find_size_one_branch(program: ExportedProgram) -> str | None:
    """Why the program may be wrong for a size of 1, if it may."""
    stacks = [node.meta.get("stack_trace", "") for node in all_calls(program.graph_module) if _computes(node)]
    if not all(stacks):
        return "The program doesn't say which lines it came from, and one may go another way"
    sources: dict[str, _Source] = {}
    for file, line, code in dict.fromkeys(frame for stack in dict.fromkeys(stacks) for frame in users_frames(stack)):
        if not code or linecache.getline(file, line).strip() != code:
            return f"{file} isn't here as it was traced, and may go another way"
        source = sources[file] = sources.get(file) or _Source(file)
        if found := next(source.questions(line), None):
            return f"{file}:{found} may go another way"
    return None


def _computes(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor) and "getitem" not in str(node.target)

"""Describes each matmul and convolution of a graph, for the choice of its plan."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from castiron.backends import wants
from castiron.ir.convolution import Convolution, Depthwise
from castiron.ir.graph import Constant, Contract, Graph, Input, Map, Node, Reduce
from castiron.ir.index import estimate, terms_of
from castiron.ir.layout import Shape, stride_order
from castiron.ir.scalar import Guard, Holds, Load, Scalar, walk
from castiron.ir.target import Target
from castiron.kernels.matmul.contraction import memory_steps, sort_axes, summands
from castiron.kernels.matmul.gpu_costs import Problem
from castiron.kernels.matmul.operands import dot_dtype, operands_of
from castiron.options import Options
from castiron.passes.matmul.convolution import window_reuse, with_convolution
from castiron.passes.matmul.epilogue import (
    LONGEST_EPILOGUE,
    epilogue_of,
    epilogue_ops,
    readers_in,
    result_bytes,
    saved_bytes,
)
from castiron.passes.matmul.info import MatmulInfo
from castiron.passes.matmul.library import is_plain, library_epilogue
from castiron.passes.matmul.library_8bit import is_int8_matmul, scaled_epilogue
from castiron.passes.matmul.library_convolution import is_result, suits_library
from castiron.passes.matmul.reductions import with_reductions
from castiron.passes.matmul.traffic import Traffic
from castiron.schedule.inlining import size_in_bytes
from castiron.schedule.layouts import preferred_strides, reading_order


def _library_ending(node: Contract, readers: Sequence[Node | None]) -> Node | None:
    (first, *others) = readers
    if first is None or others:
        return None
    return (
        first if (is_result(node, first) if isinstance(node, Convolution) else library_epilogue(node, first)) else None
    )


def _expansion(scalar: Scalar, count: int) -> float:
    """How many times larger an operand of `count` elements is than the weights that its prologue makes it from."""
    pending = [part.node for part in walk(scalar) if isinstance(part, Load)]
    for node in pending:
        pending += [source for source in node.sources if source not in pending and isinstance(node, Map)]
        if len(pending) > LONGEST_EPILOGUE or not isinstance(node, Map | Input | Constant):
            return 1
    weights = [node for node in pending if not isinstance(node, Map)]
    if all(node.dtype.size >= scalar.dtype.size for node in weights if node.dtype.is_float) and all(
        node.dtype.is_float or node.dtype is scalar.dtype for node in weights
    ):
        return 1
    return max(count * scalar.dtype.size / max(sum(map(size_in_bytes, weights)), 1), 1)


def _n_multiple(operand: Scalar) -> int:
    """What divides the widths of horizontally fused weights, so that no tile straddles two."""
    ends = [1 << 30]
    while isinstance(operand, Guard) and isinstance(operand.condition, Holds):
        ends.append(terms_of(operand.condition.index).get((), 0) + 1)
        operand = operand.otherwise
    return math.gcd(*ends) if math.gcd(*ends) >= 64 else ends[0]


def _is_aligned(scalar: Scalar, node: Contract, strides: Mapping[Node, Shape]) -> bool:
    """For 16-byte loads. Those of 8 bytes serve the few channels of an image well enough."""
    steps, width = memory_steps(scalar, node.space, strides), 8 if isinstance(node, Convolution) else 16
    runs = [estimate(size) if step == 1 else step for step, size in zip(steps, node.space, strict=True)]
    return 1 in steps and all(run * scalar.dtype.size % width == 0 for run in runs)


def _is_down_columns(node: Reduce, strides: Mapping[Node, Shape]) -> bool:
    innermost = [axis for axis in reading_order(node, strides) if node.space[axis] != 1][-1:]
    return all(axis < len(node.shape) for axis in innermost)


def _with_8bit_library(matmul: MatmulInfo, readers: Mapping[Node, Sequence[Node | None]]) -> MatmulInfo:
    last, *others = readers[matmul.node]
    if "fp8" in matmul.target.features and last and not others and scaled_epilogue(matmul.node, last):
        saved = saved_bytes(matmul.node, last, matmul.epilogue, readers)
        return replace(matmul, has_8bit_library=True, library_result=last, saved_bytes=saved)
    return replace(matmul, has_8bit_library=is_int8_matmul(matmul.node))


def matmuls_in(graph: Graph, options: Options, targets: Mapping[str, Target]) -> Iterator[MatmulInfo]:
    """One for each Contract on a GPU."""
    nodes = [node for node in graph.nodes if isinstance(node, Contract) and not isinstance(node, Depthwise)]
    nodes = [node for node in nodes if wants("select_matmuls", targets[node.device])]
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    readers, strides = (readers_in(graph), preferred_strides(graph)) if nodes else ({}, {})
    traffic = functools.cache(lambda: Traffic(graph, targets, readers))
    for node in nodes:
        first, *others = summands(node)
        operands = operands_of(first, in_job=False)
        left, right = (operand.core for operand in operands)
        dtype = dot_dtype(left.dtype, right.dtype, node.dtype)
        contraction = sort_axes(node)
        batch, m, n, k = map(estimate, contraction.sizes)
        exact = getattr(node, "exact", node.left.dtype.size < 4 or not options.tf32_matmul)
        chain = epilogue_of(node, readers)
        is_simple = batch == 1 and sum(extent != 1 for extent in node.extents) == 1
        is_simple = is_simple and not any(x.bounds or x.scale is not None for x in operands)
        problem = Problem(
            batch,
            m,
            n,
            k,
            dtype or node.dtype,
            exact,
            aligned=all(_is_aligned(core, first, strides) for core in (left, right))
            and (n < 64 or n * left.dtype.size % 16 == 0 or getattr(node, "computes", "") == "weight gradient"),
            expansion=min(_expansion(right, batch * n * k), 4),
            n_multiple=_n_multiple(right),
            is_matrix=is_simple and not isinstance(right, Guard),
            epilogue_ops=epilogue_ops(chain),
            result_bytes=result_bytes([node], chain, readers),
            window_reuse=window_reuse(node),
            summands=1 + len(others),
            is_row_major=is_simple
            and len(node.shape) == 2
            and contraction.columns[-1:] == stride_order(strides[node])[-1:],
        )
        plain = options.libraries and is_plain(node)
        has_library = plain or (options.libraries and isinstance(node, Convolution) and suits_library(node))
        last = _library_ending(node, readers[node]) if has_library else None
        saved = saved_bytes(node, last or node, chain, readers)
        layout = "".join("-k"[1 in memory_steps(x, first.space, strides)[len(node.shape) :]] for x in (left, right))
        functions = options.matmul_candidates if plain and (last or node).dtype is node.left.dtype else ()
        target, order = targets[node.device], stride_order(strides[node])
        matmul = MatmulInfo(
            node, target, problem, dtype is not None, has_library, last, chain, saved, layout, functions, order
        )
        if isinstance(node, Convolution):
            matmul = with_convolution(matmul, readers, numbers)
        elif problem.is_matrix and problem.is_row_major and problem.dtype.size > 1:
            summing = with_reductions(
                matmul, readers, numbers, lambda found: all(_is_down_columns(x, strides) for x in found)
            )
            matmul = traffic().counted(summing if summing.problem.column_sums else matmul, summing.epilogue)
        yield _with_8bit_library(matmul, readers) if options.libraries and options.libraries_8bit else matmul

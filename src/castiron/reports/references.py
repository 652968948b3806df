"""Reference results for an ATen graph: in eager, in float64, and in eager with rounding noise added."""

import copy
import operator
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate, map_arg

from castiron.compat.operators import is_operator, is_random, returns_view, writes_arguments
from castiron.frontend.values import flatten
from castiron.reports.stable_eager import StableEager
from castiron.reports.tolerance import mismatch

_NOISY_RUNS = 3


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1


def _promoted(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize > 1:
        return torch.float64
    return value.double() if _is_float(value) else value


class _InFloat64(StableEager):
    def run_node(self, node: Node) -> Any:
        op: Any = node.target
        if node.op != "call_function" or op is operator.getitem:
            return map_aggregate(super().run_node(node), _promoted)
        if (
            is_operator(op)
            and str(op).startswith(("aten.", "prims."))
            and not is_random(op)
            and "view.dtype" not in str(op)
        ):
            try:
                args, kwargs = map_aggregate(self.fetch_args_kwargs_from_env(node), _promoted)
                return map_aggregate(self.call_function(op, args, kwargs), _promoted)
            except RuntimeError:  # it has no kernel for float64
                pass
        args, kwargs = map_arg((node.args, node.kwargs), self._as_traced)
        return map_aggregate(self.call_function(op, args, kwargs), _promoted)

    def _as_traced(self, node: Node) -> Any:
        value = self.env[node]
        return value.to(node.meta["val"].dtype) if _is_float(value) and "val" in node.meta else value


class _WithNoise(StableEager):
    """Moves each computed float by a few units in its last place, which shows what rounding can turn into."""

    def __init__(self, gm: GraphModule, seed: int) -> None:
        super().__init__(gm)
        self._generator = torch.Generator().manual_seed(seed)

    def _disturbed(self, value: Any) -> Any:
        if not _is_float(value):
            return value
        step = torch.finfo(value.dtype).eps * (1 if value.itemsize == 2 else 8)
        noise = torch.randint(-1, 2, value.shape, generator=self._generator, device="cpu").to(value)
        return value * (1 + step * noise)

    def run_node(self, node: Node) -> Any:
        value, op = super().run_node(node), node.target
        computes = is_operator(op) and not returns_view(op) and not writes_arguments(op) and not is_random(op)
        return map_aggregate(value, self._disturbed) if computes else value


def _is_specified(node: Any) -> bool:
    """What attention saves for its backward has parts that may hold anything."""
    saved = isinstance(node, Node) and node.target is operator.getitem and node.args[1] != 0
    return not (saved and "attention" in str(node.all_input_nodes[0].target))


class References:
    """Make this before the graph runs, as it keeps the random state and the arguments that the graph writes."""

    def __init__(self, gm: GraphModule, args: Sequence[Any], written: Collection[int]) -> None:
        self.gm, self.written = gm, sorted(written)
        self._args = list(args)
        self._args = self.arguments()
        self._gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
        self._states = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]

    def arguments(self) -> list[Any]:
        """The arguments as they were, for one more run."""
        return [copy.deepcopy(x.detach()) if n in self.written else x for n, x in enumerate(self._args)]

    def again(self, run: Any) -> list[Any]:
        """The results of another way to run the graph, then the arguments that it wrote."""
        args = self.arguments()
        with torch.random.fork_rng(self._gpus):
            torch.set_rng_state(self._states[0])
            for gpu, state in zip(self._gpus, self._states[1], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            return [*flatten(run(args)), *(args[n] for n in self.written)]

    def _interpreted(self, interpreter: Interpreter) -> list[Any]:
        return self.again(lambda args: interpreter.run(*args, enable_io_processing=False))

    def values(self) -> dict[Node, Any]:
        """Each node's value in eager. Inputs have the values that they started with."""
        interpreter = StableEager(self.gm, garbage_collect_values=False)
        inputs = self.gm.graph.find_nodes(op="placeholder")
        writes = [x for x in self.gm.graph.nodes if is_operator(x.target) and writes_arguments(x.target)]
        self.again(
            lambda args: interpreter.run(initial_env=dict(zip(inputs, args, strict=True)) | dict.fromkeys(writes))
        )
        return interpreter.env

    @cached_property
    def _eager(self) -> list[Any]:
        return self._interpreted(StableEager(self.gm))

    @cached_property
    def _exact(self) -> list[Any]:
        def run(args: list[Any]) -> Any:
            args[:] = map(_promoted, args)
            return _InFloat64(self.gm).run(*args, enable_io_processing=False)

        return self.again(run)

    @cached_property
    def _noisy(self) -> list[list[Any]]:
        return [self._interpreted(_WithNoise(self.gm, seed)) for seed in range(_NOISY_RUNS)]

    def find_mismatch(self, found: Sequence[Any], least: float) -> str | None:
        """Describes the first wrong value in `found`, which holds the outputs and then the mutated arguments."""
        nodes = [*flatten(self.gm.graph.output_node().args[0])]
        names = [*(f"result {n}" for n in range(len(nodes))), *(f"argument {n}" for n in self.written)]
        for n, name in enumerate(names):
            if found[n] is None or (n < len(nodes) and not _is_specified(nodes[n])):
                continue
            ours, eager, exact = (torch.as_tensor(values[n]) for values in (found, self._eager, self._exact))
            ours = ours.to(eager.device)
            if mismatch(ours, [eager], exact, least):
                if still := mismatch(ours, [eager, *(torch.as_tensor(x[n]) for x in self._noisy)], exact, least):
                    return f"{name} differs from eager's: {still}"
        return None

"""Special cases of calling a compiled backward: batched and zero gradients, forward-mode AD and double backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from castiron.compat import gradients
from castiron.compat.aot_wrapper import Boxed

_LINK = "castiron's link to the inputs"
_REMEDY = "Call the function uncompiled, or take its gradient inside torch.compile with torch.func."


def with_any_gradients(incoming: Sequence[int], is_nonlinear: bool, writes: bool, run: Boxed) -> Boxed:
    """Wraps a backward to accept any gradient. `incoming` are the indices of the gradient arguments."""

    def taking(args: list[Any]) -> Sequence[Any]:
        for n in incoming:
            if gradients.is_batched(args[n]):
                if writes:
                    raise RuntimeError("A compiled backward that writes to a tensor can't take batched gradients.")
                return _one_by_one(taking, args, incoming)
            if gradients.has_tangent(args[n]):
                raise RuntimeError(f"A compiled backward would drop the tangents of forward-mode AD. {_REMEDY}")
            if gradients.is_zero(args[n]):
                args[n] = torch.zeros_like(args[n])
        return run(args)

    def backward(args: list[Any]) -> Sequence[Any]:
        if gradients.being_traced():
            raise RuntimeError(f"make_fx would take the results of a compiled backward for constants. {_REMEDY}")
        if is_nonlinear and (node := gradients.node_that_may_create_graph()):
            _refuse_double_backward(node)
        return taking(args)

    return backward


def link_non_leaf_inputs(inner: Sequence[int], call: Callable[..., Any]) -> Callable[..., Any]:
    """Records the non-leaf inputs on the backward's node, so that a double backward towards them raises too.

    `inner` are the arguments that require gradients and may not be leaves.
    """

    def linked(*args: Any) -> Any:
        if not (tensors := [args[n] for n in inner if args[n].grad_fn]):
            return call(*args)
        link, first = _DoubleBackwardError.apply(*tensors), gradients.next_node_number()
        results = call(*args)
        pending = [x.grad_fn for x in (*results, *(args[n] for n in inner)) if isinstance(x, torch.Tensor)]
        for node in pending:
            if node is None or gradients.made_before(node, first):
                continue
            if node.name() == "CompiledFunctionBackward":
                node.metadata[_LINK] = link  # type: ignore[index]
                break
            pending += [source for source, _ in node.next_functions]
        return results

    return linked if inner else call


def _refuse_double_backward(node: Any) -> None:
    """Makes double backward raise. AOTAutograd raises only on paths to saved tensors, and gives zeros on the others."""

    def hook(results: Sequence[Any], _: object) -> tuple[Any, ...] | None:
        handle.remove()  # or the node would keep itself alive
        if not torch.is_grad_enabled():
            return None
        leaves = (source.variable for source, _ in node.next_functions if isinstance(source, gradients.Leaf))
        zero = _DoubleBackwardError.apply(node.metadata.get(_LINK), *leaves)
        return tuple(result if result is None else result + zero.to(result.dtype) for result in results)

    handle = node.register_hook(hook)


class _DoubleBackwardError(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *_sources: torch.Tensor | None) -> torch.Tensor:
        return torch.tensor(-0.0, device="cpu")  # adding this changes no number

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise RuntimeError(f"torch.compile does not support double backward. {_REMEDY}")


def _one_by_one(run: Boxed, args: list[Any], incoming: Sequence[int]) -> Sequence[Any]:
    level = max(gradients.innermost_level(args[n]) for n in incoming)
    if not level:
        raise RuntimeError("A compiled backward can't take an empty batch of gradients.")
    batches = {n: batch for n in incoming if len(batch := gradients.members(args[n], level))}
    with gradients.outside_batch():
        rounds = [
            run([batches[n][member] if n in batches else arg for n, arg in enumerate(args)])
            for member in range(min(map(len, batches.values())))
        ]
        return [
            gradients.as_batch(torch.stack(parts), level) if isinstance(parts[0], torch.Tensor) else parts[0]
            for parts in zip(*rounds, strict=True)
        ]

"""Ties together the results that share memory, as eager does. To autograd, a Program's are unrelated tensors.

A write to one could else spoil another that is saved for a backward, or leave it out of the gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from castiron.compat.output_aliases import AliasGroup, share_memory


def with_output_aliases(alias_groups: Sequence[AliasGroup], call: Callable[..., Any]) -> Callable[..., Any]:
    def related(*args: Any) -> Any:
        results = list(call(*args))
        for aliases in alias_groups:
            if not results[aliases.head].is_inference():
                _restore_aliases(aliases, results)
            for n, earlier in aliases.repeats:
                results[n] = results[earlier]
        return results

    return related if alias_groups else call


def share_version_counter(owner: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A new object for `tensor`, which shares `owner`'s count of writes."""
    twin = owner.detach()
    twin.data = tensor  # which takes all but that count
    return twin


def _restore_aliases(aliases: AliasGroup, results: list[Any]) -> None:
    head = results[aliases.head]
    for n in aliases.apart:
        if not results[n].requires_grad:
            results[n] = share_version_counter(head, results[n])
    for number, views in aliases.views:
        base = share_version_counter(head, _all_memory(results[views[0]])) if number is None else results[number]
        for n in views:
            if share_memory(view := results[n], base):
                results[n] = base.as_strided(view.shape, view.stride(), view.storage_offset())


def _all_memory(view: torch.Tensor) -> torch.Tensor:
    return view.as_strided((view.untyped_storage().nbytes() // view.element_size(),), (1,), 0)

"""Restores eager's aliasing between outputs. To autograd, a Program's outputs are unrelated tensors.

Without this, a write to one output could silently corrupt another that is saved for backward, or be missed by its
gradient.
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
    """A new tensor object for `tensor` that shares `owner`'s version counter."""
    twin = owner.detach()
    twin.data = tensor  # this replaces everything but the version counter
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

"""Finds how the outputs of a Dynamo graph alias one another in eager."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.fx import GraphModule

from castiron.compat.dynamo import example_of, memory_of
from castiron.compat.workarounds import Workaround

share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


@dataclass(frozen=True)
class AliasGroup:
    """Outputs, by index, that share one new storage. AOTAutograd handles those that require gradients."""

    head: int  # the others share this one's version counter
    apart: tuple[int, ...]  # not views, as far as autograd is concerned
    # Each base's index (None if it isn't an output), with its views.
    views: tuple[tuple[int | None, tuple[int, ...]], ...]
    repeats: tuple[tuple[int, int], ...]  # each with the earlier result that is the same object


def alias_groups(gm: GraphModule) -> tuple[AliasGroup, ...]:
    given = {memory_of(node) for node in gm.graph.find_nodes(op="placeholder")}
    groups: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
    results = gm.graph.output_node().args[0]
    for n, node in enumerate(results if isinstance(results, tuple | list) else ()):
        if (x := example_of(node)) is not None and (memory := memory_of(node)) not in given:
            groups[memory][n] = x
    found = (_alias_group(group) for group in groups.values() if len(group) > 1 and Workaround.OUTPUT_ALIASES.is_on)
    return tuple(aliases for aliases in found if aliases.apart or aliases.views or aliases.repeats)


def _alias_group(group: dict[int, torch.Tensor]) -> AliasGroup:
    first: dict[int, int] = {}
    apart, repeats = [], []
    views: dict[int, list[int]] = defaultdict(list)
    for n, x in group.items():
        base = x._base
        if x.requires_grad or (base is not None and base.requires_grad):
            continue
        if first.setdefault(id(x), n) != n:
            repeats.append((n, first[id(x)]))
        elif torch.is_inference_mode_enabled():  # inference tensors have no version counters
            continue
        elif base is not None and torch.is_grad_enabled() and _is_plain_view(x, base):
            views[id(base)].append(n)
        else:
            apart.append(n)
    bases = tuple((first.get(base), tuple(numbers)) for base, numbers in views.items())
    return AliasGroup(min(group), tuple(apart), bases, tuple(repeats))


def _is_plain_view(x: torch.Tensor, base: torch.Tensor) -> bool:
    return x.dtype == base.dtype and not any(each.is_conj() or each.is_neg() for each in (x, base))

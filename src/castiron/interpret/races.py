"""The race detector: finds accesses whose result depends on the order of a launch's tasks (thread blocks, on a GPU)."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from castiron.ir.kernel import Argument

# A "store" replaces a value, an "update" reads and replaces it, and "shared" writes are allowed to collide.
Kind = Literal["read", "store", "update", "shared"]


class Races:
    """Record every access, then ask. Arguments may overlap, so they are compared by address."""

    def __init__(self, memory: Mapping[Argument, Tensor], written: set[Argument]) -> None:
        self.starts = {argument: tensor.data_ptr() for argument, tensor in memory.items()}
        spans = {argument: (start, start + memory[argument].nbytes) for argument, start in self.starts.items()}
        self.watched = {
            argument
            for argument, (start, end) in spans.items()
            if any(start < spans[other][1] and spans[other][0] < end for other in written)
        }
        self.accesses: dict[tuple[Argument, Kind], list[tuple[Tensor, Tensor, Tensor]]] = {}

    def record(self, argument: Argument, kind: Kind, offsets: Tensor, tasks: Tensor, values: Tensor | None) -> None:
        """`values` are the bits of a store."""
        self.accesses.setdefault((argument, kind), []).append((offsets, tasks, tasks if values is None else values))

    def find(self) -> str | None:
        """A description of one race, if there is any."""
        if not self.accesses:
            return None
        manners = list(self.accesses)
        unit = min(argument.dtype.size for argument, _ in manners)
        parts = []
        for number, ((argument, _), records) in enumerate(self.accesses.items()):
            offsets, tasks, values = map(torch.cat, zip(*records, strict=True))
            first = self.starts[argument] + offsets * argument.dtype.size
            for byte in range(0, argument.dtype.size, unit):
                parts.append((first + byte, tasks, values.long(), torch.full_like(first, number)))
        addresses, tasks, values, numbers = map(torch.cat, zip(*parts, strict=True))
        distinct, cells = addresses.unique(return_inverse=True)

        def of_kind(kind: Kind) -> Tensor:
            return torch.tensor([each == kind for _, each in manners])[numbers]

        def anywhere(flags: Tensor) -> Tensor:
            return torch.zeros_like(distinct).index_add_(0, cells, flags.long()) > 0

        def varies(quantity: Tensor) -> Tensor:
            return anywhere(torch.empty_like(distinct).scatter_(0, cells, quantity)[cells] != quantity)

        # Tasks may share a cell if all read it, if all store the same value, or if all write in a way that may collide.
        harmless = ~anywhere(~of_kind("read")) | ~anywhere(~of_kind("shared"))
        harmless |= ~anywhere(~of_kind("store")) & ~varies(values)
        racing = (varies(tasks) & ~harmless).nonzero()
        if len(racing) == 0:
            return None
        there = cells == racing[0]
        events = []
        for number, task in dict.fromkeys(zip(numbers[there].tolist(), tasks[there].tolist(), strict=True)):
            argument, kind = manners[number]
            offset = (int(distinct[racing[0]]) - self.starts[argument]) // argument.dtype.size
            events.append(f"task {task} {'reads' if kind == 'read' else 'writes'} {argument}[{offset}]")
        return ", ".join(list(dict.fromkeys(events))[:6])

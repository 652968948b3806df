"""Runs a forward or a backward with its buffers at planned addresses in the arena, so that every step has the same."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from castiron.compat import cuda_graphs
from castiron.compat.tensors import real_tensors
from castiron.ir.builder import symbols_in
from castiron.ir.index import Atom, evaluate, round_up
from castiron.ir.program import Allocate
from castiron.plan.memory import lifetimes_of, size_of
from castiron.runtime.encode import device_number
from castiron.runtime.executable import Executable
from castiron.serving.arena import Arena, Cell, Placement, Plans
from castiron.serving.packing import FOREVER, Need, Packer
from castiron.serving.training import Training

_ALIGNMENT = 512  # that of PyTorch's allocator, which libraries count on for their fastest kernels
_MOST_PLACEMENTS = 128  # each forward that waits for its backward needs one


class Placer:
    """A call takes the oldest placement that is safe, so a loop that repeats itself makes no more of them."""

    def __init__(self, executable: Executable, device: str, training: Training) -> None:
        self._executable, self._is_backward = executable, training.is_backward
        self._program = program = executable.program
        self._gpu, self._lifetimes = device_number(device), lifetimes_of(program.steps, program.buffers)
        self._returned = program.returned_buffers
        usable = {n for n in training.placeable(program) if program.buffers[n].device == device}
        usable &= self._lifetimes.keys()
        allocated = [x.buffer for x in program.steps if isinstance(x, Allocate) and x.buffer in usable]
        donors = usable - self._returned if training.is_backward else set()
        self._donors = {n: x for n, x in program.inputs.items() if x in donors and n not in program.written}
        self._sizes = {n: size_of(program.buffers[n]) for n in allocated}
        symbols = symbols_in(tuple(self._sizes.values()))
        self._bindings = [binding for binding in program.bindings if binding.symbol in symbols]
        self._seen: set[tuple[int, ...]] = set()  # values of those symbols
        self._room: dict[int, int] = {}  # the most bytes that each buffer has needed, so smaller sizes need no new plan
        self._arenas: dict[int, Arena] = {}  # by stream
        self.count = 0  # of the placements that it has made

    def run(self, arenas: "weakref.WeakValueDictionary[tuple[int, int], Arena]", args: list[Any]) -> list[Any]:
        # A hook may copy a saved tensor on another stream and count on `record_stream`, which the arena can't see.
        if cuda_graphs.is_capturing(self._gpu) or (not self._is_backward and cuda_graphs.has_saved_tensor_hooks()):
            return self._executable.run(args)
        stream = cuda_graphs.current_stream(self._gpu)
        if (arena := self._arenas.get(stream)) is None:
            arena = self._arenas[stream] = arenas.setdefault((self._gpu, stream), Arena(self._gpu))
        if not arena.lock.acquire(blocking=False):
            return self._executable.run(args)
        try:
            if placement := self._choose(arena, args):
                arena.lend(placement)
                args.append(placement.argument)
            return self._executable.run(args)
        finally:
            arena.lock.release()

    def _choose(self, arena: Arena, args: list[Any]) -> Placement | None:
        if (values := tuple([binding.value_in(args) for binding in self._bindings])) not in self._seen:
            self._make_room(arena, values)
        if (plans := arena.plans.get(self)) is None or plans.room is not self._room:
            plans = arena.plans[self] = Plans(self._room)
        lent = arena.lent()
        for placement in plans.placements:
            if placement.is_safe(args, lent):
                return placement
        if len(plans.placements) >= _MOST_PLACEMENTS:
            return None
        with real_tensors():
            plans.placements.append(self._plan(arena, plans, args))
        return plans.placements[-1]

    def _make_room(self, arena: Arena, values: tuple[int, ...]) -> None:
        known: dict[Atom, int] = {binding.symbol: value for binding, value in zip(self._bindings, values, strict=True)}
        found = {size: evaluate(size, known) for size in set(self._sizes.values())}
        if larger := {n: found[size] for n, size in self._sizes.items() if found[size] > self._room.get(n, 0)}:
            self._room = self._room | larger
            if self in arena.plans:
                arena.reset_if_idle()  # its slabs may be too small to be of use
        self._seen.add(values)

    def _plan(self, arena: Arena, plans: Plans, args: list[Any]) -> Placement:
        buffers, slots, packer = self._program.buffers, self._executable.slots, Packer(arena.sizes)
        donated = self._keep_clear(packer, arena.lent(), args)
        replacing = self._replace_donated(packer, plans.room, donated, args)
        others = {n: size for n, size in plans.room.items() if n not in replacing}
        overflow, addresses = self._pack(packer.copy(), others, plans.gradients, _by_size)
        if overflow:  # either order can leave holes that the other fills
            other = self._pack(packer, others, plans.gradients, _by_area)
            overflow, addresses = other if other[0] < overflow else (overflow, addresses)
        if overflow:
            arena.grow(overflow)
        addresses |= {n: donated[argument].start for n, argument in replacing.items()}
        cells = {
            n: arena.cell(at, plans.room[n], getattr(torch, buffers[n].dtype.label)) for n, at in addresses.items()
        }
        tensors = {slots[n]: cell.tensor for n, cell in cells.items()}
        returned = {n: cell for n, cell in cells.items() if n in self._returned}
        if self._is_backward:
            plans.gradients |= {(cell.start, _aligned(plans.room[n])): n for n, cell in returned.items()}
        self.count += 1
        argument = self.count, tuple(map(tensors.get, range(max(tensors, default=-1) + 1)))
        replaced = list(replacing.values())
        return Placement(argument, cells.values(), list(returned.values()), donated, replaced, plans.gradients)

    def _keep_clear(self, packer: Packer, lent: Iterable[Placement], args: list[Any]) -> dict[int, Cell]:
        """Takes the memory that others hold. Returns the cells that only an argument holds, which are free after it."""
        alone = {cuda_graphs.storage_key(args[n]): n for n in self._donors if cuda_graphs.is_last_reference(args, n)}
        donated, avoided = {}, set[tuple[int, int]]()
        for placement in lent:
            for cell in filter(Cell.holders, placement.returned):
                last = FOREVER
                if cell.key in alone and cell.holders() == 1:
                    donated[alone[cell.key]], last = cell, self._lifetimes[self._donors[alone[cell.key]]][1]
                packer.take(cell.start, Need(_aligned(cell.end - cell.start), 0, last))
            if not self._is_backward:  # gradients outlive this step, and may be in any of their places in the next
                avoided.update(placement.gradients)
        for address, size in avoided:
            packer.take(address, Need(size, 0, FOREVER))
        return donated

    def _replace_donated(
        self, packer: Packer, sizes: Mapping[int, int], donated: Mapping[int, Cell], args: list[Any]
    ) -> dict[int, int]:
        """Puts buffers in the cells of the arguments that they may replace. Returns each one's argument."""
        arguments, replacing = {self._donors[n]: n for n in donated}, {}
        for n, size in sizes.items():
            if (old := self._program.buffers[n].replaces) is not None and old in arguments:
                cell = donated[arguments[old]]
                if size <= cell.end - cell.start and not args[arguments[old]].storage_offset():
                    packer.take(cell.start, Need(_aligned(size), *self._lifetimes[n]))
                    replacing[n] = arguments[old]
        return replacing

    def _pack(
        self,
        packer: Packer,
        sizes: Mapping[int, int],
        gradients: Mapping[tuple[int, int], int],
        order: Callable[[Need], tuple[int, int]],
    ) -> tuple[int, dict[int, int]]:
        """Two stacks: activations grow upwards and are freed downwards, and gradients follow them from the top.

        Gradients go where they have been before if they can, or a forward that must avoid them would never settle.
        Returns the bytes that don't fit in the arena, and the addresses.
        """
        needs = {n: Need(_aligned(size), *self._lifetimes[n]) for n, size in sizes.items()}
        results = sorted(needs.keys() & self._returned, key=lambda n: (needs[n].first, n))
        needs |= {n: needs[n]._replace(last=FOREVER) for n in results}
        before: dict[int, list[int]] = {}
        for (address, _), n in gradients.items():
            before.setdefault(n, []).append(address)
        addresses = {}
        for n in results:
            at = packer.take_one_of(before.get(n, ()), needs[n]) if self._is_backward else packer.take_lowest(needs[n])
            if at is not None:
                addresses[n] = at
        for n in sorted(needs.keys() - self._returned, key=lambda n: (order(needs[n]), n)):
            addresses[n] = packer.take_lowest(needs[n])
        addresses |= {n: packer.take_highest(needs[n]) for n in results if n not in addresses}
        return packer.overflow, addresses


def _by_size(need: Need) -> tuple[int, int]:
    return -need.size, need.first


def _by_area(need: Need) -> tuple[int, int]:
    return -need.size * (need.last - need.first + 1), need.first


def _aligned(size: int) -> int:
    return round_up(size, _ALIGNMENT)

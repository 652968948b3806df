"""The min-cut partitioner: chooses what the forward saves for the backward, and what the backward recomputes.

Edge weights are bytes of memory traffic. Each forward value has two vertices, "computed" and "available". A value is
saved if the cut separates the two, and recomputed if both fall on the backward's side.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from castiron.compat import joint as tags
from castiron.frontend.rewriting import insert_before
from castiron.jit import recompute_costs
from castiron.jit.backward_order import delay_matmuls, delay_recomputed
from castiron.jit.joint_passes import prepare_for_partition
from castiron.schedule.min_cut import UNCUTTABLE, FlowNetwork

aten = torch.ops.aten

_LAST_RESORT = 1 << 100  # more than all real costs together
_OPERATIONS_PER_BYTE = 150  # what a GPU's matmuls do while it moves a byte. For a CPU this understates their time
_TIME_FOR_MEMORY = 1 / 20  # a hundredth of a step's time is worth a fifth of its saved activations


def _ancestors(roots: Iterable[Node], stop: Collection[Node] = ()) -> set[Node]:
    """The roots and all that they depend on, looking no further than `stop`."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(() if node in stop else node.all_input_nodes)
    return found


def _has_effect(node: Node) -> bool:
    return node.op == "call_function" and (
        recompute_costs.is_random(node) or (node.is_impure() and not _is_attention(node))
    )


def _is_attention(node: Node) -> bool:
    # Whether it really is random is up to `is_random`.
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


class _Partitioner:
    """A joint graph, with the analyses that the cut's costs depend on."""

    def __init__(self, joint: GraphModule, outputs: int, static: Collection[int]) -> None:
        *self.nodes, output = joint.graph.nodes
        results = output.args[0]
        self.returned = {node for node in results[:outputs] if isinstance(node, Node)}
        self.gradients = [node for node in results[outputs:] if isinstance(node, Node)]
        self.static = {node for n, node in enumerate(joint.graph.find_nodes(op="placeholder")) if n in static}
        self.changed = {tags.storage_of(node) for node in tags.changed_by_forward(joint)} - {None}
        self.effects = {node for node in self.nodes if _has_effect(node)}
        self.fusing = {node for node in self.nodes if recompute_costs.fuses(node)}
        self.backward: set[Node] = set()  # these can run nowhere else
        early = _ancestors(self.returned)
        for node in self.nodes:
            belongs = tags.traced_in_backward(node) and node.op == "call_function"
            belongs = belongs and (
                node in self.effects or (node not in early and not recompute_costs.is_size_arithmetic(node))
            )
            if belongs or tags.is_tangent(node) or not self.backward.isdisjoint(node.all_input_nodes):
                self.backward.add(node)
        self.stage = self._stages()
        self.compared = self._compared()
        self.streams, self.stream_checkpoints = self._residual_streams()
        self.favours_memory = False  # over a little time

    def has_time_to_spare(self, saved: Iterable[Node]) -> bool:
        """Whether the matmuls take so long that to write a byte again is a fair price for not saving it."""
        time = sum(map(recompute_costs.matmul_operations, self.nodes)) / _OPERATIONS_PER_BYTE
        held = sum(recompute_costs.size_in_bytes(node) for node in saved if node.op != "placeholder")
        return _TIME_FOR_MEMORY * time > held > 0

    def _compared(self) -> set[Node]:
        """Values that backward compares for equality, as to find a maximum. Recomputing may round differently."""
        pending = [
            source for node in self.backward if recompute_costs.compares_floats(node) for source in node.all_input_nodes
        ]
        found = set()
        while pending:
            node = pending.pop()
            if recompute_costs.is_exact(node):
                pending.extend(node.all_input_nodes)
            elif self.is_tensor(node):
                found.add(node)
        return found

    def _stages(self) -> dict[Node, int]:
        """The most kernel boundaries on any path to each node. A value that crosses one is in memory anyway."""
        stage: dict[Node, int] = {}
        for node in self.nodes:
            stage[node] = max((stage[source] for source in node.all_input_nodes), default=0)
            stage[node] += node.op == "call_function" and node not in self.fusing
        return stage

    def _residual_streams(self) -> tuple[set[Node], set[Node]]:
        """The values that each build on one from an earlier kernel, and every √n-th of them in a chain of n.

        The backward needs the last of them first, so all that it recomputes in a row are in memory together.
        """
        depths: dict[Node, int] = defaultdict(int)
        links = []
        for node in self.nodes:
            if node in self.fusing and node not in self.backward and (size := recompute_costs.elements(node)):
                sources = [x for x in node.all_input_nodes if x in self.fusing and recompute_costs.elements(x) == size]
                depths[node] = max((depths[source] for source in sources), default=0)
                is_later = any(self.stage[source] < self.stage[node] for source in sources)
                if is_later and not self.backward.isdisjoint(recompute_costs.readers(node)):
                    depths[node] += 1
                    links.append(node)
        period = max(math.ceil(math.sqrt(max(depths.values(), default=0))), 2)
        return set(links), {node for node in links if depths[node] % period == 0}

    def stored_by_forward(self, node: Node) -> bool:
        if recompute_costs.producer(node) not in self.fusing or node in self.returned:
            return True
        readers = (x for x in recompute_costs.readers(node) if x not in self.backward and x.op != "output")
        return any(self.stage[reader] > self.stage[node] for reader in readers)

    def cost_to_save(self, node: Node, recomputable: bool) -> int:
        value = node.meta.get("val")
        if isinstance(value, tuple | list) or (value is None and node.op != "placeholder"):
            return UNCUTTABLE
        if not isinstance(value, torch.Tensor):
            return _LAST_RESORT if isinstance(value, torch.SymFloat | torch.SymBool | int) else 1
        if recomputable and (tags.checkpointed(node) or recompute_costs.is_view(node)):
            return _LAST_RESORT
        size = 2 + recompute_costs.size_in_bytes(node)
        if self.changed and tags.storage_of(node) in self.changed:
            return 3 * size  # it has to be copied first
        if node in self.static:
            return size // 2  # it is read, but takes no memory
        return size if self.stored_by_forward(node) else 2 * size

    def cost_to_recompute(self, node: Node) -> int | None:
        if node.op == "get_attr":
            return 0
        if node.op == "placeholder" or node in self.effects or node.meta.get("unbacked_bindings"):
            return None
        if (
            tags.checkpointed(node)
            or node is not recompute_costs.producer(node)
            and tags.checkpointed(recompute_costs.producer(node))
        ):
            return None if tags.must_save(node) and self.is_tensor(node) else 0
        if node not in self.fusing or node in self.compared or (tags.must_save(node) and self.is_tensor(node)):
            return None
        cost = recompute_costs.recompute_cost(node)
        if cost is None or recompute_costs.is_view(node):
            return cost
        size = recompute_costs.size_in_bytes(node)
        unfused = [user for user in recompute_costs.readers(node) if user in self.backward and user not in self.fusing]
        if node in (self.stream_checkpoints if self.favours_memory else self.streams):
            return cost + 2 * size  # the kernel that rebuilds the next value stores this one, and a later one reads it
        if self.favours_memory and unfused and all(map(recompute_costs.is_matmul, unfused)):
            return cost + size // 2  # less than saving it, if its sources are saved anyway
        return cost + 2 * size * bool(unfused)

    @staticmethod
    def is_tensor(node: Node) -> bool:
        return isinstance(node.meta.get("val"), torch.Tensor)

    def saved(self) -> list[Node]:
        read = [source for node in self.nodes if node in self.backward for source in node.all_input_nodes]
        needed = [node for node in dict.fromkeys(read + self.gradients) if node not in self.backward]
        network, candidates = FlowNetwork(), set(needed)
        for node in needed:
            network.to_sink((node, "available"))
        for node in reversed(self.nodes):
            if node in candidates:
                cost = self.cost_to_recompute(node)
                network.connect((node, "computed"), (node, "available"), self.cost_to_save(node, cost is not None))
                network.from_source((node, "computed"), UNCUTTABLE if cost is None else cost)
                for source in () if cost is None else node.all_input_nodes:
                    candidates.add(source)
                    network.connect((source, "available"), (node, "computed"))
        forward = network.source_side()
        cut = {node for node in candidates if (node, "computed") in forward and (node, "available") not in forward}
        used = _ancestors(needed, stop=cut)
        return [node for node in self.nodes if node in cut and node in used]

    def snapshots(self, saved: Sequence[Node]) -> list[Node]:
        """Copies of the saved values that the forward goes on to overwrite. Backward reads these instead."""
        in_backward = _ancestors([*self.backward, *self.gradients], stop=set(saved)) - set(saved)
        copies = []
        for node in saved:
            readers = [user for user in node.users if user in in_backward and not _writes(user, node)]
            if readers and self.changed and tags.storage_of(node) in self.changed:
                anchor = next(other for other in self.nodes if other > node and other.op != "placeholder")
                copies.append(insert_before(anchor, aten.clone.default, node))
                tags.pin(copies[-1], backward=False)
                for reader in readers:
                    reader.replace_input_with(node, copies[-1])
        return copies


def _writes(user: Node, node: Node) -> bool:
    return user.target is aten.copy_.default and user.args[0] is node


def partition(
    joint: GraphModule,
    _inputs: Any,
    *,
    num_fwd_outputs: int,
    static_lifetime_input_indices: Sequence[int] | None = None,
    **_: Any,
) -> tuple[GraphModule, GraphModule]:
    prepare_for_partition(joint)
    joint.graph.eliminate_dead_code()
    partitioner = _Partitioner(joint, num_fwd_outputs, set(static_lifetime_input_indices or ()))
    saved = partitioner.saved()
    if partitioner.has_time_to_spare(saved):
        partitioner.favours_memory = True
        saved = partitioner.saved()
    saved += partitioner.snapshots(saved)
    for node in partitioner.nodes:
        if node in partitioner.effects or (_is_attention(node) and not tags.checkpointed(node)):
            tags.pin(node, backward=node in partitioner.backward)
    forward, backward = tags.split(joint, saved, num_fwd_outputs)
    recomputed = {node.name for node in partitioner.nodes if node not in partitioner.backward}
    if partitioner.favours_memory:
        delay_matmuls(backward, recomputed)
    delay_recomputed(backward, recomputed)
    return forward, backward

"""A rewrite of the joint graph: max pooling saves one byte for each window, in place of an index of eight."""

import operator
from typing import Any

from torch.fx import GraphModule, Node

from castiron.compat.operators import schema_argument
from castiron.frontend.lowerings.pool_offsets import BACKWARD, OFFSETS, POOLS, fits_a_byte
from castiron.frontend.lowerings.pooling import for_each_dimension
from castiron.frontend.rewriting import insert_before, replace


def save_pool_offsets(joint: GraphModule) -> None:
    for rank, (forward, backward) in POOLS.items():
        for pool in joint.graph.find_nodes(op="call_function", target=forward):
            for indices in [x for x in pool.users if x.target is operator.getitem and x.args[1] == 1]:
                if indices.users and all(user.target is backward for user in indices.users):
                    _use_offsets(pool, indices, rank)


def _use_offsets(pool: Node, indices: Node, rank: int) -> None:
    settings = _settings(pool, rank)
    is_same = all(_settings(gradient, rank) == settings for gradient in indices.users)
    is_static = all(isinstance(number, int) for setting in settings[:4] for number in setting)
    if is_same and is_static and fits_a_byte(indices.meta["val"].shape, settings):
        offsets = insert_before(pool, OFFSETS, pool.args[0], *settings)
        for gradient in list(indices.users):
            replace(gradient, insert_before(gradient, BACKWARD, *gradient.args[:2], offsets, *settings))


def _settings(node: Node, rank: int) -> list[Any]:
    width, stride, *rest = (schema_argument(node, name) for name in ("kernel_size", "stride", "padding", "dilation"))
    return [*(for_each_dimension(x, rank) for x in (width, stride or width, *rest)), schema_argument(node, "ceil_mode")]

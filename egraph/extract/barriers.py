"""Holding the compiler to the plan: a `Store` wherever the costs assumed that it would not fuse."""

from egraph.cost.estimate import kernel_offers
from egraph.cost.pricing import Pricing
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.call import NamedCall
from tensor_ir.ops.control import Store
from tensor_ir.ops.movement import Broadcast, Reshape


def _needs_barrier(value: Node) -> bool:
    source = value.inputs[0] if isinstance(value.op, Reshape) else value
    return bool(source.inputs) and not isinstance(source.op, Broadcast | Store)


def with_barriers(graph: Graph, pricing: Pricing) -> Graph:
    stored: set[Node] = set()
    for node, offer in kernel_offers(graph, pricing):
        stored.update(node.inputs if offer.barrier_before else (), [node] * offer.barrier_after)

    def copy(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, NamedCall):
            return Node(node.op, operands)
        copied = Node(node.op.with_regions([with_barriers(region, pricing) for region in node.op.regions]), operands)
        return Node(Store(), [copied]) if node in stored and _needs_barrier(copied) else copied

    return graph.rebuild(copy)

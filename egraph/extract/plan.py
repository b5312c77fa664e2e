"""Handing the chosen offers on, so that a writer or a lowering has nothing left to choose."""

from dataclasses import dataclass
from types import MappingProxyType

from egraph.cost.estimate import Chosen, kernel_offers
from egraph.cost.model import Offer
from egraph.cost.pricing import Pricing
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.call import NamedCall
from tensor_ir.ops.control import Store
from tensor_ir.ops.movement import Broadcast, Reshape


@dataclass(frozen=True)
class Plan:
    graph: Graph
    """With a `Store` wherever an offer assumed that the compiler would not fuse. Bundles keep those."""
    offers: dict[Node, Offer]
    """For each node of the graph and of its regions, apart from the bodies of users' composites."""


def plan(graph: Graph, pricing: Pricing, chosen: Chosen = MappingProxyType({})) -> Plan:
    offers: dict[Node, Offer] = {}
    return Plan(_planned(graph, pricing, chosen, offers), offers)


def _planned(graph: Graph, pricing: Pricing, chosen: Chosen, offers: dict[Node, Offer]) -> Graph:
    stored: set[Node] = set()
    own: dict[Node, Offer] = {}
    for node, offer in kernel_offers(graph, pricing, chosen):
        stored.update(node.inputs if offer.barrier_before else (), [node] * offer.barrier_after)
        if not pricing.is_conversion(offer, node.type) and (node not in own or offer.fuses is not None):
            own[node] = offer

    def copy(node: Node, operands: list[Node]) -> Node:
        op = node.op
        if not isinstance(op, NamedCall):
            op = op.with_regions([_planned(region, pricing, chosen, offers) for region in op.regions])
        copied = Node(op, operands)
        if node in own:
            offers[copied] = own[node]
        return Node(Store(), [copied]) if node in stored and _needs_barrier(copied) else copied

    return graph.rebuild(copy)


def _needs_barrier(value: Node) -> bool:
    source = value.inputs[0] if isinstance(value.op, Reshape) else value
    return bool(source.inputs) and not isinstance(source.op, Broadcast | Store)

"""The predicted cost of one graph.

Unlike extraction's additive costs, this knows who reads each value: one that has several readers is stored once
and loaded by each, where extraction would let them share a single fused copy.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from egraph.cost.model import STORED, CostModel, Offer
from egraph.cost.pricing import Pricing
from tensor_ir.errors import UnsupportedModelError
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Trait
from tensor_ir.ops.call import NamedCall, open_graphs
from tensor_ir.ops.movement import Broadcast, Reshape
from tensor_ir.types import TensorType


@dataclass(frozen=True)
class Estimate:
    nodes: int
    ops: dict[str, int]
    flops: int
    bytes: int
    seconds: float
    weight_bytes: int


def weight_bytes(graph: Graph) -> int:
    return sum(weight.type.nbytes for weight in graph.weights())


def estimate(graph: Graph, costs: CostModel, sample_sizes: Mapping[str, int] = MappingProxyType({})) -> Estimate:
    """Each region counts once, as if every loop ran one turn."""
    pricing = Pricing(costs, sample_sizes)
    nodes = [node for each in open_graphs(graph) for node in each.nodes]
    nodes = [node for node in nodes if not node.op.has(Trait.FREE)]
    offers = list(_all_offers(graph, pricing))
    seconds, moved = sum(offer.seconds for offer in offers), sum(offer.moved_bytes for offer in offers)
    ops = dict(Counter(node.op.name for node in nodes).most_common())
    return Estimate(
        len(nodes), ops, sum(node_flops(node, pricing) for node in nodes), moved, seconds, weight_bytes(graph)
    )


def predicted_seconds(graph: Graph, pricing: Pricing) -> float:
    return sum(offer.seconds for offer in _all_offers(graph, pricing))


def _all_offers(graph: Graph, pricing: Pricing) -> Iterator[Offer]:
    for each in open_graphs(graph):
        yield from (offer for _, offer in kernel_offers(each, pricing))


def node_flops(node: Node, pricing: Pricing) -> int:
    if isinstance(node.op, NamedCall):
        return sum(node_flops(inner, pricing) for inner in node.op.body.nodes)
    types = [pricing.sample_type(each.type) for each in (node, *node.inputs)]
    tensors = [type_ for type_ in types if isinstance(type_, TensorType)]
    return pricing.sample_op(node.op).flops(*tensors) if len(tensors) == len(types) else 0


@dataclass(frozen=True, eq=False)
class _Plan:
    """A way to get one form of a value."""

    node: Node
    offer: Offer
    steps: tuple["_Plan", ...]
    price: float
    """What one reader pays: nothing for a shared value, which is computed in any case."""
    shared: bool = False


def _shared_values(graph: Graph) -> set[Node]:
    readers = Counter([*graph.outputs, *(operand for node in graph.nodes for operand in set(node.inputs))])
    for node in reversed(graph.nodes):
        if isinstance(node.op, Broadcast | Reshape):
            readers[node.inputs[0]] += readers[node] - 1
    return {node for node, count in readers.items() if count > 1}


def _consider(plans: dict[str, _Plan], node: Node, offer: Offer, steps: Iterable[_Plan | None]) -> bool:
    distinct = dict.fromkeys(steps)
    ready = tuple(step for step in distinct if step)
    price = offer.seconds + sum(step.price for step in ready)
    better = len(ready) == len(distinct) and (offer.form not in plans or price < plans[offer.form].price)
    if better:
        plans[offer.form] = _Plan(node, offer, ready, price)
    return better


def _convert(plans: dict[str, _Plan], node: Node, pricing: Pricing) -> None:
    conversions = pricing.conversions(node.type)
    while any(_consider(plans, node, offer, [plans.get(offer.needs[0])]) for offer in conversions):
        pass


def kernel_offers(graph: Graph, pricing: Pricing) -> list[tuple[Node, Offer]]:
    """The cheapest way to run each node of this very graph."""
    shared = _shared_values(graph)
    best: dict[Node, dict[str, _Plan]] = {}
    for node in graph.nodes:
        plans = best[node] = {}
        for offer in pricing.offers(node.op, node.type, tuple(map(pricing.operand, node.inputs))):
            steps = (best[operand].get(form) for operand, form in zip(node.inputs, offer.needs, strict=True))
            _consider(plans, node, offer, steps)
        _convert(plans, node, pricing)
        if node in shared and STORED in plans:
            plans[STORED] = replace(plans[STORED], price=0, shared=True)
            _convert(plans, node, pricing)
        if not plans:
            raise UnsupportedModelError(f"the target cannot run {node.op.name} giving {node.type}, from {node.sources}")
    offers, paid = [], set()
    pending = [best[node][STORED] for node in dict.fromkeys(graph.outputs)]
    while pending:
        plan = pending.pop()
        if plan not in paid:
            if plan.shared or not plan.price:
                paid.add(plan)
            offers.append((plan.node, plan.offer))
            pending += plan.steps
    return offers

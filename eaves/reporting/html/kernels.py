"""The kernels that a cost model predicts: each stored value, with all that is fused into its making.

Nothing here knows a cost model's own forms, so it holds for every target.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from eaves.reporting.html.labels import count_ops, headline, is_heavy, kind_of
from egraph.cost.estimate import kernel_offers, node_flops
from egraph.cost.model import STORED, Offer
from egraph.cost.pricing import Pricing
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.call import open_graphs


@dataclass(eq=False)
class KernelRow:
    result: Node
    nodes: dict[Node, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds of each node: its own work, the loads of its operands and the store of its result."""
    flops: int = 0
    bytes: int = 0

    @property
    def seconds(self) -> float:
        return sum(self.nodes.values())

    @cached_property
    def main(self) -> Node:
        """The node that it goes by."""
        return max(self.nodes, key=lambda node: (is_heavy(node.op), self.nodes[node]))

    @property
    def kind(self) -> str:
        return kind_of(self.main.op)

    @cached_property
    def label(self) -> str:
        return headline(count_ops(dict.fromkeys([self.main, *reversed(self.nodes)])))


def kernels_of(graph: Graph, pricing: Pricing) -> list[KernelRow]:
    """Their seconds and their bytes add up to the graph's estimate."""
    return [kernel for each in open_graphs(graph) for kernel in _kernels(each, pricing) if kernel.seconds > 0]


def node_seconds(kernels: list[KernelRow]) -> dict[Node, float]:
    seconds: dict[Node, float] = defaultdict(float)
    for kernel in kernels:
        for node, spent in kernel.nodes.items():
            seconds[node] += spent
    return seconds


def _kernels(graph: Graph, pricing: Pricing) -> Iterator[KernelRow]:
    unpaid: dict[tuple[Node, str], list[Offer]] = defaultdict(list)
    for node, offer in kernel_offers(graph, pricing):
        unpaid[node, offer.form].append(offer)
    # Stored values first. What they leave over is a fused value whose readers were all paid for elsewhere.
    for node, form in sorted(unpaid, key=lambda value: value[1] != STORED):
        while unpaid[node, form]:
            yield _kernel(node, form, unpaid, pricing)


def _kernel(result: Node, form: str, unpaid: dict[tuple[Node, str], list[Offer]], pricing: Pricing) -> KernelRow:
    kernel, pending = KernelRow(result), [(result, form, result)]
    while pending:
        node, form, reader = pending.pop()
        if not unpaid.get((node, form)):
            continue
        offer = unpaid[node, form].pop()
        if pricing.is_conversion(offer, node.type):
            payer, steps = reader if offer.needs[0] == STORED else node, [(node, offer.needs[0], reader)]
        else:
            kernel.flops += node_flops(node, pricing)
            payer = reader if compact_weight(node) is not None else node
            steps = [(operand, need, payer) for operand, need in zip(node.inputs, offer.needs, strict=True)]
        kernel.nodes[payer] += offer.seconds
        kernel.bytes += offer.moved_bytes
        pending += [step for step in dict.fromkeys(steps) if step[1] != STORED]
    return kernel


def alike(kernels: list[KernelRow]) -> list[tuple[KernelRow, int]]:
    """One of each set of equal kernels with their number, the most expensive set first."""
    first: dict[object, KernelRow] = {}
    counts = Counter(first.setdefault((k.label, k.result.type, k.flops, k.bytes, k.seconds), k) for k in kernels)
    return sorted(counts.items(), key=lambda entry: -entry[0].seconds * entry[1])

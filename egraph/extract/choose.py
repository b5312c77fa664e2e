"""From an e-graph to the cheapest graph in it: states the extraction problem, and builds its answer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

from egraph.core.terms import ENode, Terms
from egraph.cost.estimate import Chosen, kernel_offers
from egraph.cost.model import STORED, Offer, OfferKey
from egraph.cost.pricing import Pricing
from egraph.extract import ExtractionProblem, extract
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.weights import Weight

_SECONDS_PER_NODE = 2e-8
_SECONDS_PER_REWRITE = 4e-9
"""Between equally fast graphs these prefer the smaller, and then the one that the user wrote."""


@dataclass(frozen=True)
class Choice:
    graph: Graph
    rules: Counter[str]
    """How many of the graph's nodes each rule built."""
    seconds: float
    stop_reason: str
    ways: dict[int, int]
    """For each class of the problem that the graph needs, the node that was taken."""
    enodes: dict[Node, ENode]
    """What each of the graph's nodes was in the e-graph."""
    offers: Chosen


class Chooser:
    """Each (class, form) is a class of the problem, and each offer for it a node."""

    def __init__(self, graph: Graph, terms: Terms, pricing: Pricing, stored: Set[Weight] = frozenset()) -> None:
        """Weights that are `stored` anyway are not charged for."""
        self._graph, self._terms, self._stored = graph, terms, stored
        self.states: dict[tuple[int, str], int] = {}
        self.ways: list[tuple[ENode | None, Offer]] = []
        self._owners: list[int] = []
        self._children: list[tuple[int, ...]] = []
        self._roots = tuple(self._state(terms.add(node), STORED) for node in graph.outputs)
        self._list_ways(pricing)
        self._start = self._ways_of(kernel_offers(graph, pricing), pricing)

    def _state(self, value: int, form: str) -> int:
        return self.states.setdefault((value, form), len(self.states))

    def _list_ways(self, pricing: Pricing) -> None:
        classes = self._terms.classes()
        operands = {value: pricing.operand(self._terms.value(value)) for value in classes}
        for value, enodes in classes.items():
            type_ = enodes[0].node.type
            ways: list[tuple[ENode | None, Offer]] = [
                (enode, offer)
                for enode in enodes
                if value not in enode.children
                for offer in pricing.offers(enode.node.op, type_, tuple([operands[x] for x in enode.children]))
            ]
            for enode, offer in [*ways, *((None, offer) for offer in pricing.conversions(type_))]:
                sources = enode.children if enode else (value,)
                self.ways.append((enode, offer))
                self._owners.append(self._state(value, offer.form))
                self._children.append(tuple([self._state(*need) for need in zip(sources, offer.needs, strict=True)]))

    def _ways_of(self, offers: Iterable[tuple[Node, Offer]], pricing: Pricing) -> dict[int, int]:
        """The input graph as a solution of the problem, so that extraction can only improve on it."""
        wanted: dict[int, tuple[Op | None, tuple[int | None, ...]]] = {}
        for node, offer in offers:
            converts = pricing.is_conversion(offer, node.type)
            sources = map(self._terms.add, [node] if converts else node.inputs)
            children = tuple([self.states.get(need) for need in zip(sources, offer.needs, strict=True)])
            if (state := self.states.get((self._terms.add(node), offer.form))) is not None:
                wanted[state] = None if converts else node.op, children
        return {
            state: way
            for way, (state, children, (enode, _)) in enumerate(
                zip(self._owners, self._children, self.ways, strict=True)
            )
            if (want := wanted.get(state)) and want[1] == children and want[0] == (enode.node.op if enode else None)
        }

    def problem(self, seconds_per_weight_byte: float) -> ExtractionProblem:
        def cost(enode: ENode | None, offer: Offer) -> float:
            if enode is None:
                return offer.seconds
            if isinstance(enode.node.op, ConstantOp):
                is_new = enode.node.op.weight not in self._stored
                return offer.seconds + seconds_per_weight_byte * enode.node.tensor.nbytes * is_new
            return offer.seconds + _SECONDS_PER_NODE + _SECONDS_PER_REWRITE * bool(enode.rule)

        return ExtractionProblem(self._owners, self._children, [cost(*way) for way in self.ways], self._roots)

    def cheapest(self, seconds_per_weight_byte: float, effort: float) -> Choice:
        extraction = extract(self.problem(seconds_per_weight_byte), self._start, effort)
        built: dict[tuple[Op, tuple[Node, ...]], Node] = {(node.op, ()): node for node in self._graph.inputs}
        rules: Counter[str] = Counter()

        def once(op: Op, operands: tuple[Node, ...], like: Node, rule: str = "") -> Node:
            if (op, operands) not in built:
                built[op, operands] = Node(op, operands, like.sources)
                rules[rule] += 1
            return built[op, operands]

        values: dict[int, Node] = {}
        enodes: dict[Node, ENode] = {}
        offers: dict[Node, set[OfferKey]] = defaultdict(set)
        for state, way in extraction.choices.items():
            enode, offer = self.ways[way]
            operands = tuple(values[child] for child in self._children[way])
            values[state] = once(enode.node.op, operands, enode.node, enode.rule) if enode else operands[0]
            if enode:
                enodes[values[state]] = enode
                offers[values[state]].add(offer.key)
        del rules[""]
        graph = replace(self._graph, outputs=tuple(values[root] for root in self._roots))
        return Choice(graph, rules, extraction.cost, extraction.stop_reason, extraction.choices, enodes, offers)

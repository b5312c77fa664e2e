"""The regions in which two graphs differ.

Rules rewrite whole networks at once, as when every layer turns channels last, so connected changes would make one
useless region. Instead each graph's changed nodes gather around its heavy ops, and their weights or their
source names pair those up.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from eaves.reporting.html.labels import is_heavy
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Trait
from tensor_ir.ops.call import open_graphs
from tensor_ir.ops.conv_forms import Patches
from tensor_ir.ops.movement import Pad
from tensor_ir.walk import post_order
from tensor_ir.weights import Weight


@dataclass(eq=False)
class ChangedRegion:
    before: list[Node] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)
    saving: float = 0
    """In predicted seconds."""

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(source for node in self.before or self.after for source in node.sources))


def operands(node: Node) -> list[Node]:
    """What it reads at run time, seen through barriers."""
    found = []
    for operand in node.inputs:
        while operand.op.has(Trait.FORWARDS):
            operand = operand.inputs[0]
        if compact_weight(operand) is None:
            found.append(operand)
    return list(dict.fromkeys(found))


def changed_regions(before: Graph, after: Graph, seconds: tuple[Mapping[Node, float], ...]) -> list[ChangedRegion]:
    """`seconds` has each node's, before and after."""
    old, new = _keys(before), _keys(after)
    regions = _regions(_Side(_unmatched(old, new)), _Side(_unmatched(new, old)))
    for region in regions:
        region.saving = sum(seconds[0].get(node, 0) for node in region.before)
        region.saving -= sum(seconds[1].get(node, 0) for node in region.after)
    return regions


def _keys(graph: Graph) -> dict[Node, Hashable]:
    """A node is unchanged if the other graph has one with its key."""
    return {
        node: (node.sources, node.op.with_regions(()), *(compact_weight(x) or x.type for x in node.inputs))
        for each in open_graphs(graph)
        for node in each.nodes
        if not node.op.has(Trait.FREE) and compact_weight(node) is None
    }


def _unmatched(ours: Mapping[Node, Hashable], theirs: Mapping[Node, Hashable]) -> list[Node]:
    left, unmatched = Counter(theirs.values()), []
    for node, key in ours.items():
        left[key] -= 1
        if left[key] < 0:
            unmatched.append(node)
    return unmatched


class _Side:
    """One graph's changed nodes, each given to an anchor: the heavy op before it, or else the one after it."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        position = {node: place for place, node in enumerate(nodes)}
        self.reader = {x: node for node in reversed(nodes) for x in operands(node) if x in position}
        self.anchor: dict[Node, Node] = {}
        for node in nodes:
            prepares_operand = isinstance(node.op, Pad | Patches)
            earlier = [self.anchor[x] for x in operands(node) if x in self.anchor and not prepares_operand]
            if is_heavy(node.op) or earlier:
                self.anchor[node] = node if is_heavy(node.op) else max(earlier, key=position.__getitem__)
        for node in reversed(nodes):
            if node not in self.anchor:
                self.anchor[node] = self.anchor[self.reader[node]] if node in self.reader else node

    def stored_weights(self) -> Iterator[tuple[Node, Weight]]:
        """Each heavy op, with each large weight of the model's file that its own are made from."""
        for node in self.nodes:
            if is_heavy(node.op):
                steps = post_order(filter(None, map(compact_weight, node.inputs)), lambda weight: weight.operands)
                yield from ((node, weight) for weight in steps if weight.reader)


def _links(removed: _Side, added: _Side) -> Iterator[tuple[Hashable, Hashable]]:
    """Pairs of anchors and source names that belong to one region."""
    by_weight = _pairs_by_weight(removed, added)
    yield from by_weight
    settled, paired = {new for new, _ in by_weight}, {old for _, old in by_weight}

    by_source: dict[str, list[Node]] = defaultdict(list)
    for node in removed.nodes:
        for source in node.sources:
            by_source[source].append(node)
    # The light nodes around a heavy op have often drifted in from its neighbours, so their sources do not count.
    named = dict.fromkeys(
        (anchor, source)
        for node, anchor in added.anchor.items()
        if anchor not in settled and (anchor is node or not is_heavy(anchor.op))
        for source in node.sources
    )
    yield from named
    for source in dict.fromkeys(source for _, source in named):
        for node in [node for node in by_source[source] if is_heavy(node.op)] or by_source[source]:
            paired.add(removed.anchor[node])
            yield source, removed.anchor[node]

    # A new node takes the source of the last node that it replaces. So one that left no trace went into its reader.
    for node, reader in removed.reader.items():
        if removed.anchor[node] not in paired and removed.anchor[reader] is not removed.anchor[node]:
            paired.add(removed.anchor[node])
            yield removed.anchor[node], removed.anchor[reader]


def _pairs_by_weight(removed: _Side, added: _Side) -> list[tuple[Node, Node]]:
    """New heavy ops with the old ones whose weights they took over, which is surer than a source name."""
    owners: dict[Weight, list[Node]] = defaultdict(list)
    for node, weight in removed.stored_weights():
        owners[weight].append(node)
    return [(node, owners[weight][0]) for node, weight in added.stored_weights() if len(owners[weight]) == 1]


def _regions(removed: _Side, added: _Side) -> list[ChangedRegion]:
    neighbours: dict[Hashable, list[Hashable]] = defaultdict(list)
    for a, b in _links(removed, added):
        neighbours[a].append(b)
        neighbours[b].append(a)
    regions: list[ChangedRegion] = []
    region_of: dict[Hashable, ChangedRegion] = {}
    for anchor in (*removed.anchor.values(), *added.anchor.values()):
        if anchor not in region_of:
            regions.append(ChangedRegion())
            linked: list[Hashable] = post_order([anchor], neighbours.__getitem__)
            region_of.update(dict.fromkeys(linked, regions[-1]))
    for node in removed.nodes:
        region_of[removed.anchor[node]].before.append(node)
    for node in added.nodes:
        region_of[added.anchor[node]].after.append(node)
    return regions

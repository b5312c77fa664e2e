"""The changes in words. What went is counted in the model's own nodes, and each saving belongs to one sentence."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from eaves.reporting.html.changes import ChangedRegion
from eaves.reporting.html.labels import MOVEMENT, count_ops, is_heavy, kind_of, op_label
from eaves.reporting.html.text import short
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Trait
from tensor_ir.ops.movement import Broadcast

_MOST_KINDS = 6


@dataclass(frozen=True)
class Change:
    """Regions that were rewritten alike, whatever their sizes. The first gains or loses most."""

    words: str
    regions: list[ChangedRegion]

    @property
    def sentence(self) -> str:
        return f"In {len(self.regions):,} places, {self.words}." if len(self.regions) > 1 else f"{self.words}."

    @property
    def saving(self) -> float:
        return sum(region.saving for region in self.regions)

    @property
    def sizes_differ(self) -> bool:
        return len({tuple(node.type for node in region.before) for region in self.regions}) > 1


def tell(regions: Iterable[ChangedRegion], before: Graph, node_ops: Mapping[str, str]) -> list[Change]:
    """Those that change the predicted time most come first. `node_ops` has the op of each node of the model."""
    main = _main_nodes(before)
    alike: dict[str, list[ChangedRegion]] = defaultdict(list)
    for region in regions:
        if words := _words(region, main, node_ops):
            alike[words].append(region)
    changes = [Change(words, sorted(each, key=lambda region: -abs(region.saving))) for words, each in alike.items()]
    return sorted(changes, key=lambda change: -abs(change.saving))


def _main_nodes(graph: Graph) -> set[Node]:
    """The one that stands for each node of the model, as the matmul does for a Gemm with its bias."""
    parts: dict[tuple[str, ...], list[Node]] = defaultdict(list)
    for node in _shown(graph.all_nodes()):
        if not node.op.has(Trait.FREE) and compact_weight(node) is None:
            parts[node.sources].append(node)
    return {
        max(reversed(nodes), key=lambda node: (is_heavy(node.op), kind_of(node.op) != MOVEMENT))
        for nodes in parts.values()
    }


def _shown(nodes: Iterable[Node]) -> list[Node]:
    """Broadcasts are explicit only in the tensor IR."""
    return [node for node in nodes if not isinstance(node.op, Broadcast)]


def _words(region: ChangedRegion, main: set[Node], node_ops: Mapping[str, str]) -> str | None:
    """None for a difference that only the tensor IR shows."""
    old, new = _shown(region.before), _shown(region.after)
    whole = [node for node in old if node in main]
    if _essence(old) == _essence(new) or not (whole or new):
        return None
    if not old:
        return f"{listing(count_ops(new), 'op')} {_be(new)} added"
    names = (node_ops.get(next(iter(node.sources), ""), op_label(node.op)) for node in _heavy_first(whole))
    subject = listing(Counter(names), "node") if whole else listing(count_ops(old), "op")
    if not new:
        return f"{subject} {_be(whole)} removed"
    if count_ops(old) == count_ops(new):
        return f"{subject} got other weights, shapes or layouts"
    return f"{subject} became {listing(count_ops(new), 'op')}"


def _essence(nodes: Sequence[Node]) -> Counter[object]:
    return Counter((x.op.with_regions(()), *(compact_weight(each) or each.type for each in x.inputs)) for x in nodes)


def _heavy_first(nodes: Sequence[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: not is_heavy(node.op))


def _be(nodes: Sequence[Node]) -> str:
    return "was" if len(nodes) == 1 else "were"


def listing(counts: Mapping[str, int], noun: str) -> str:
    """As in "2 Conv, 1 Add and 1 Relu nodes"."""
    parts, numbers = [f"{count:,} {short(name)}" for name, count in counts.items()], list(counts.values())
    if len(parts) > _MOST_KINDS:
        parts[_MOST_KINDS - 1 :] = [f"{sum(numbers[_MOST_KINDS - 1 :]):,} other"]
    return f"{' and '.join(filter(None, [', '.join(parts[:-1]), parts[-1]]))} {noun}{'s' * (sum(numbers) != 1)}"


def rules_by_region(
    changes: Sequence[Change], rule_sources: Mapping[str, Sequence[str]]
) -> dict[ChangedRegion, list[str]]:
    by_source: dict[str, list[str]] = defaultdict(list)
    for rule, sources in rule_sources.items():
        for source in sources:
            by_source[source].append(rule)
    return {
        region: sorted({rule for source in _telling_sources(region) for rule in by_source[source]})
        for change in changes
        for region in change.regions
    }


def _telling_sources(region: ChangedRegion) -> list[str]:
    """Not those of light ops that only moved, since the rules of the next region touch them too."""
    gone = count_ops(region.before) - count_ops(region.after)
    nodes = [node for node in region.before if is_heavy(node.op) or op_label(node.op) in gone]
    return [source for node in nodes for source in node.sources] or region.sources

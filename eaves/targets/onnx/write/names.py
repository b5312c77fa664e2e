"""Names for nodes and values: the source's own wherever a node survives, and unique across all subgraphs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from eaves.targets.onnx.write.terms import Kept, OnnxNode
from tensor_ir.weights import Weight

_MOST_ABSORBED = 4
"""How many nodes back to look for the one that took in those after it, as a Conv takes in a batch norm."""


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._tries: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name


def op_type_of(term: OnnxNode | Kept) -> str:
    return term.op_type if isinstance(term, OnnxNode) else term.op.label.rpartition(".")[2]


def survivors(terms: Sequence[OnnxNode | Kept], source: ir.Model) -> dict[OnnxNode | Kept, ir.Node]:
    """The source node that each term continues: one of its own kind if possible, and none twice."""
    named = {source_name(node): node for node in source.graph.all_nodes() if node.op_type != "Constant"}
    free = set(named.values())
    matched: dict[OnnxNode | Kept, ir.Node] = {}
    for steps, same_kind in ((0, True), (_MOST_ABSORBED, True), (0, False)):
        for term in (term for term in terms if term not in matched):
            nearby = _upstream([named[name] for name in term.sources if name in named], steps, free)
            fitting = (node for node in nearby if not same_kind or node.op_type == op_type_of(term))
            if (node := next(fitting, None)) is not None:
                matched[term] = node
                free.remove(node)
    return matched


def _upstream(nodes: list[ir.Node], steps: int, free: set[ir.Node]) -> Iterator[ir.Node]:
    """These nodes and those just before them, as far as none has survived. A rewrite is credited to its last node."""
    for _ in range(steps + 1):
        nodes = [node for node in dict.fromkeys(nodes) if node in free]
        yield from nodes
        nodes = [before for node in nodes for before in node.predecessors()]


def source_name(node: ir.Node) -> str:
    """What the reader calls a node."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def weight_name(weight: Weight) -> str:
    return weight.name or next((f"{each.name}_folded" for each in weight.ancestry() if each.name), "constant")

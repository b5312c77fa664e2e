"""Names for nodes and values: the source's own wherever a node survives, and unique across all subgraphs."""

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from eaves.formats.onnx.write.terms import Call, Kept
from tensor_ir.weights import Weight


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


def op_type_of(term: Call | Kept) -> str:
    return term.op_type if isinstance(term, Call) else term.op.label.rpartition(".")[2]


def survivors(terms: Sequence[Call | Kept], source: ir.Model) -> dict[Call | Kept, ir.Node]:
    """The source node that each term continues: one of its own kind if possible, and none twice."""
    nodes = {source_name(node): node for node in source.graph.all_nodes() if node.op_type != "Constant"}
    matched: dict[Call | Kept, ir.Node] = {}
    for same_kind in (True, False):
        for term in terms:
            for name in term.sources:
                fits = name in nodes and (not same_kind or nodes[name].op_type == op_type_of(term))
                if fits and term not in matched:
                    matched[term] = nodes.pop(name)
    return matched


def source_name(node: ir.Node) -> str:
    """What the reader calls a node."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def weight_name(weight: Weight) -> str:
    return weight.name or next((f"{each.name}_folded" for each in weight.ancestry() if each.name), "constant")

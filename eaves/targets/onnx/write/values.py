"""The term that stands for each node of one graph."""

from collections import defaultdict

from eaves.targets.onnx.write.builder import Builder
from eaves.targets.onnx.write.terms import Term
from tensor_ir.graph import Graph, Node
from tensor_ir.types import TensorType


class Values:
    def __init__(self, graph: Graph, builder: Builder) -> None:
        self.builder = builder
        self.outputs = set(graph.outputs)
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for operand in node.inputs:
                self.readers[operand].append(node)
        self._terms: dict[Node, Term] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._terms

    def set(self, node: Node, term: Term) -> None:
        self._terms[node] = term
        if self.only_reader(node) is None:
            self.builder.shared.add(term)

    def only_reader(self, node: Node) -> Node | None:
        readers = self.readers[node]
        return readers[0] if len(readers) == 1 and node not in self.outputs else None

    def loose(self, node: Node) -> Term:
        """A term that broadcasts to the node's value, for an op that broadcasts by itself."""
        return self._terms[node]

    def exact(self, node: Node) -> Term:
        term = self._terms[node]
        if not isinstance(node.type, TensorType) or term.shape == node.shape:
            return term
        with self.builder.origin(node.sources):
            return self.builder.expand(term, node.shape)

    def operands(self, node: Node) -> list[Term]:
        return [self.exact(operand) for operand in node.inputs]

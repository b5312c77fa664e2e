"""A graph for where the kernels do not run."""

from tensor_ir.graph import Graph, Node
from tensor_ir.ops.call import NamedCall
from tensor_ir.ops.kernels.epilogue import Kernel


def has_kernels(graph: Graph) -> bool:
    return any(isinstance(node.op, Kernel) for node in graph.all_nodes())


def without_kernels(graph: Graph) -> Graph:
    """Each kernel as its expansion. Its weights are unpacked once, where a lowered expansion does so on every run."""

    def expanded(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Kernel):
            return node.op.expand(*operands)
        if isinstance(node.op, NamedCall):
            return Node(node.op, operands)
        return Node(node.op.with_regions([without_kernels(region) for region in node.op.regions]), operands)

    return graph.rebuild(expanded) if has_kernels(graph) else graph

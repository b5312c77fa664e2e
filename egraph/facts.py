"""What guards may ask about the graph that a stage starts from."""

from collections import defaultdict
from functools import cached_property

from egraph.magnitude import Magnitudes
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.movement import Slice


class Facts:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.magnitudes = Magnitudes()

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = defaultdict(list)
        for node in self._graph.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    @cached_property
    def partly_used(self) -> set[Node]:
        """The values that may be needed only in part, because every path from them ends in one slice.

        This only steers the search: a slice moved above any other value would add work.
        """
        cut_by: dict[Node, Slice] = {}
        outputs = set(self._graph.outputs)
        for node in reversed(self._graph.nodes):
            cuts = {
                user.op
                if isinstance(user.op, Slice)
                else None
                if isinstance(user.op, Dot) and user.inputs[1] is node
                else cut_by.get(user)
                for user in self.users[node]
            }
            if node not in outputs and len(cuts) == 1 and (cut := cuts.pop()) is not None:
                cut_by[node] = cut
        return set(cut_by)

"""What guards may ask about the graph that a stage starts from."""

from collections import defaultdict
from functools import cached_property

from egraph.core.magnitude import Magnitudes
from tensor_ir.dims import at_most, product
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.indexing import Gather
from tensor_ir.ops.kernels.integer import ByteKernel
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tensor_ir.ops.reduction import Reduce
from tensor_ir.ops.window import Conv, Pool
from tensor_ir.steps import before_steps
from tensor_ir.ties import arrangements
from tensor_ir.types import is_float
from tensor_ir.weights import Weight


def _takes_fewer(op: Gather, table: Node, indices: Node) -> bool:
    count, length = product(indices.shape), table.shape[op.axis]
    return count == 1 or at_most(count + 1, length)


class Facts:
    def __init__(self, graph: Graph, *, packs_weights: bool = False) -> None:
        self._graph = graph
        self.packs_weights = packs_weights
        """Whether kernels are on offer, which hold a weight in 16 bits where that changes no value."""
        self.magnitudes = Magnitudes()

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = defaultdict(list)
        for node in self._graph.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    def is_tied(self, constant: Node) -> bool:
        """Whether a matmul reads this constant too, in any arrangement."""
        return isinstance(constant.op, ConstantOp) and arrangements(constant.op.weight)[-1] in self._multiplied

    @cached_property
    def _multiplied(self) -> set[Weight]:
        read = (x for x, users in self.users.items() if any(isinstance(user.op, Dot | Transpose) for user in users))
        return {arrangements(x.op.weight)[-1] for x in read if isinstance(x.op, ConstantOp)}

    @cached_property
    def partly_used(self) -> set[Node]:
        """The values that may be needed only in part, because every path from them ends in one slice or gather.

        This only steers the search: a slice moved above any other value would add work.
        """
        cut_by: dict[Node, object] = {}

        def cut_in(user: Node, value: Node) -> object:
            if isinstance(user.op, Slice):
                return user.op
            if isinstance(user.op, Gather) and user.inputs[0] is value and _takes_fewer(user.op, *user.inputs):
                return user.op, user.inputs[1]
            return None if isinstance(user.op, Dot | Gather) and user.inputs[1] is value else cut_by.get(user)

        outputs = set(self._graph.outputs)
        for node in reversed(self._graph.nodes):
            cuts = {cut_in(user, node) for user in self.users[node]}
            if node not in outputs and len(cuts) == 1 and (cut := cuts.pop()) is not None:
                cut_by[node] = cut
        return set(cut_by)

    @cached_property
    def split_later(self) -> dict[Node, set[int]]:
        """For each value, the ranks that reshapes raise it to, after ops that can work on blocks. It only steers."""
        ranks: dict[Node, set[int]] = {}
        for node in reversed(self._graph.nodes):
            ranks[node] = set()
            for user in self.users[node]:
                if isinstance(user.op, Elementwise | Broadcast | Slice | Pad | Concat | Reduce | Pool):
                    ranks[node] |= ranks[user]
                elif isinstance(user.op, Reshape) and user.rank > node.rank:
                    ranks[node].add(user.rank)
        return ranks

    @cached_property
    def brittle(self) -> list[Node]:
        """The values whose last bit may decide an integer or a boolean, and which only exact rules may rewrite.

        After a product or a convolution that bit already depends on the order of a sum, and nothing is lost.
        """
        summed: set[Node] = set()
        for node in self._graph.nodes:
            is_sum = isinstance(node.op, Dot | Conv) and is_float(node.dtype)
            is_sum |= isinstance(node.op, ByteKernel) and node.op.epilogue.scale  # It stands for one of floats.
            if is_sum or any(operand in summed for operand in node.inputs):
                summed.add(node)
        return [node for node in before_steps(self._graph) - summed if node.inputs]

"""Python's record of the e-graph: the op and the operands of each node that egglog knows by number."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from egraph.core.pattern import PatternNode
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.types import Type
from tensor_ir.walk import post_order


@dataclass(frozen=True, slots=True)
class ENode:
    node: Node
    op_id: int
    children: tuple[int, ...]
    rule: str
    """The rule that first built it, or "" for a node of the input graph."""


@dataclass(frozen=True, slots=True)
class Equation:
    """A rule's claim that two values are equal."""

    root: Node
    value: Node
    rule: str
    first_new: int
    """The number of the first e-node that it added, if it added any."""
    term: PatternNode | None = None
    captures: Mapping[str, Any] = field(default_factory=dict)
    """What the rule matched."""


Signature: TypeAlias = tuple[Op, tuple[tuple[Type, bool], ...]]
"""What the copies of a node in a model's layers share."""


def signature(node: Node) -> Signature:
    return node.op, tuple([(operand.type, compact_weight(operand) is not None) for operand in node.inputs])


class Terms:
    """Numbers nodes, and follows the merges of their classes. A class goes by the number of its lowest node."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.enodes: list[ENode] = []
        self.equations: list[Equation] = []
        """Those that merged two classes, oldest first."""
        self.brittle: set[int] = set()
        """The classes that only exact rules may rewrite."""
        self._op_ids: dict[Op, int] = {}
        self._by_structure: dict[tuple[int, tuple[int, ...]], int] = {}
        self._numbers: dict[Node, int] = {}
        self._parents: list[int] = []
        self._values: list[Node] = []

    def op_id(self, op: Op) -> int:
        number = self._op_ids.setdefault(op, len(self.ops))
        if number == len(self.ops):
            self.ops.append(op)
        return number

    def unknown(self, root: Node) -> list[Node]:
        """The nodes of a value that have not been added, operands first."""
        known = self._numbers
        return [] if root in known else post_order([root], lambda node: [x for x in node.inputs if x not in known])

    def number(self, node: Node) -> int:
        """The e-node of a node that has been added."""
        return self._numbers[node]

    def add(self, root: Node, rule: str = "") -> int:
        """The class of a value, whose nodes are added where they are new."""
        if root not in self._numbers:
            for node in self.unknown(root):
                key = self.op_id(node.op), tuple([self.find(self._numbers[x]) for x in node.inputs])
                number = self._numbers[node] = self._by_structure.setdefault(key, len(self.enodes))
                if number == len(self.enodes):
                    self.enodes.append(ENode(node, *key, rule))
                    self._parents.append(number)
                    self._values.append(node)
        return self.find(self._numbers[root])

    def find(self, number: int) -> int:
        parents = self._parents
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    def union(self, a: int, b: int) -> bool:
        """Merge two classes, and say whether they were apart."""
        kept, merged = sorted((self.find(a), self.find(b)))
        if kept == merged:
            return False
        self._parents[merged] = kept
        if merged in self.brittle:
            self.brittle.add(kept)
        if compact_weight(self._values[kept]) is None and compact_weight(self._values[merged]) is not None:
            self._values[kept] = self._values[merged]
        return True

    def value(self, number: int) -> Node:
        """The node that stands for a class in rules: a fixed one if it has any, so that what is built on it folds."""
        return self._values[self.find(number)]

    def classes(self) -> dict[int, list[ENode]]:
        """Each class's distinct e-nodes, oldest first, with classes as their children."""
        found: dict[int, dict[tuple[int, tuple[int, ...]], ENode]] = {}
        for number, enode in enumerate(self.enodes):
            children = tuple([self.find(child) for child in enode.children])
            members = found.setdefault(self.find(number), {})
            if (enode.op_id, children) not in members:
                members[enode.op_id, children] = ENode(enode.node, enode.op_id, children, enode.rule)
        return {number: list(members.values()) for number, members in found.items()}

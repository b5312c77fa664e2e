"""Python's record of the e-graph: the op and the operands of each node that egglog knows by number."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from egraph.core.analyses import CONSTANT, EAGER, Analysis
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.types import Type
from tensor_ir.walk import post_order

T = TypeVar("T")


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
    premises: tuple[int, ...] = ()
    """The e-nodes that the rule matched, if saturation was asked to record them."""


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
        self._op_ids: dict[Op, int] = {}
        self._by_structure: dict[tuple[int, tuple[int, ...]], int] = {}
        self._numbers: dict[Node, int] = {}
        self._parents: list[int] = []
        self._facts: dict[Analysis[Any], dict[int, Any]] = defaultdict(dict)
        self._constants: dict[int, Node | None] = self._facts[CONSTANT]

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
                    for analysis in EAGER:
                        self._facts[analysis][number] = analysis.make(node, ())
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
        for analysis, facts in self._facts.items():
            if kept in facts and merged in facts:
                facts[kept] = analysis.merge(facts[kept], facts.pop(merged))
        return True

    def fact(self, analysis: Analysis[T], number: int) -> T:
        """What an analysis knows of an e-node's class."""
        facts: dict[int, T] = self._facts[analysis]
        if (root := self.find(number)) not in facts:
            # An oldest e-node reads only older classes, so this walk meets no cycle.
            def operands(value: int) -> list[int]:
                enode = self.enodes[value]
                return [self.find(child) for child in enode.children if analysis.reads_operands(enode.node)]

            for value in post_order([root], lambda value: [x for x in operands(value) if x not in facts]):
                facts[value] = analysis.make(self.enodes[value].node, [facts[x] for x in operands(value)])
        return facts[root]

    def learn(self, analysis: Analysis[T], number: int, fact: T) -> None:
        """Merge in a fact about a class that its e-nodes do not show."""
        self._facts[analysis][self.find(number)] = analysis.merge(self.fact(analysis, number), fact)

    def value(self, number: int) -> Node:
        """The node that stands for a class in rules: a constant if it has one, so that what is built on it folds."""
        root = self.find(number)
        return self._constants[root] or self.enodes[root].node

    def classes(self) -> dict[int, list[ENode]]:
        """Each class's distinct e-nodes, oldest first, with classes as their children."""
        found: dict[int, dict[tuple[int, tuple[int, ...]], ENode]] = {}
        for number, enode in enumerate(self.enodes):
            children = tuple([self.find(child) for child in enode.children])
            members = found.setdefault(self.find(number), {})
            if (enode.op_id, children) not in members:
                members[enode.op_id, children] = ENode(enode.node, enode.op_id, children, enode.rule)
        return {number: list(members.values()) for number, members in found.items()}

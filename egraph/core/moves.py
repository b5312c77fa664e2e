"""Walking the e-graph through moves: the ops that only rearrange, pick or repeat elements."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from egraph.core.terms import ENode, Terms
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.movement import Broadcast, Reshape, Slice, Transpose

Move: TypeAlias = Reshape | Transpose | Slice | Broadcast

_MAX_ARRANGEMENTS = 48
"""Of one value."""


@dataclass(frozen=True)
class Moved:
    """A class, and the moves between it and another, in the order in which they apply."""

    value: int
    moves: tuple[Op, ...] = ()

    def of(self, node: Node) -> Node:
        for move in self.moves:
            node = Node(move, [node])
        return node


def unmoved(node: Node) -> list[Node]:
    """The node, what it moves, and so on."""
    chain = [node]
    while isinstance(chain[-1].op, Move):
        chain.append(chain[-1].inputs[0])
    return chain


def source_class(terms: Terms, value: int) -> int:
    """The class that a value only moves, as the model has it."""
    return terms.add(unmoved(terms.value(value))[-1])


class ClassIndex:
    """Of an e-graph that does not change meanwhile."""

    def __init__(self, terms: Terms) -> None:
        self.members = terms.classes()
        self._below: dict[int, list[Moved]] = {}

    @cached_property
    def users(self) -> dict[int, list[tuple[int, ENode]]]:
        users: dict[int, list[tuple[int, ENode]]] = defaultdict(list)
        for value, enodes in self.members.items():
            for enode in enodes:
                for child in dict.fromkeys(enode.children):
                    users[child].append((value, enode))
        return users

    def below(self, value: int) -> list[Moved]:
        """The classes that this one is an arrangement of, nearest first."""
        if value not in self._below:
            found, seen = [Moved(value)], {value}
            for each in found:
                for enode in self.members[each.value]:
                    op = enode.node.op
                    if isinstance(op, Move) and enode.children[0] not in seen and len(found) < _MAX_ARRANGEMENTS:
                        seen.add(enode.children[0])
                        found.append(Moved(enode.children[0], (op, *each.moves)))
            self._below[value] = found
        return self._below[value]

    def above(self, value: int) -> list[Moved]:
        """The classes that are arrangements of this one, nearest first."""
        found, seen = [Moved(value)], {value}
        for each in found:
            for user, enode in self.users[each.value]:
                if isinstance(enode.node.op, Move) and user not in seen and len(found) < _MAX_ARRANGEMENTS:
                    seen.add(user)
                    found.append(Moved(user, (*each.moves, enode.node.op)))
        return found

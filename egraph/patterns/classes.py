"""The e-graph as a matcher walks it: down and up through moves, to the ops that compute."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from egraph.core.terms import ENode, Terms
from egraph.patterns.forms import Move
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.call import NamedCall

_MAX_VIEWS = 48
"""How many arrangements of one value are looked at."""


@dataclass(frozen=True)
class View:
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


class Classes:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.members = terms.classes()
        self._below: dict[int, list[View]] = {}

    @cached_property
    def users(self) -> dict[int, list[tuple[int, ENode]]]:
        users: dict[int, list[tuple[int, ENode]]] = defaultdict(list)
        for value, enodes in self.members.items():
            for enode in enodes:
                for child in dict.fromkeys(enode.children):
                    users[child].append((value, enode))
        return users

    def is_original(self, value: int) -> bool:
        """Whether the graph that was saturated holds this value."""
        return not self.members[value][0].rule

    def results_of(self, composite: str) -> list[int]:
        """The classes that a call of this composite already gives."""
        calls = (
            value
            for value, (first, *_) in self.members.items()
            if isinstance(first.node.op, NamedCall) and first.node.op.label == composite
        )
        return [result for call in calls for result, _ in self.users[call]]

    def source(self, value: int) -> int:
        """The class that a value only moves, as the model spells it."""
        return self.terms.add(unmoved(self.terms.value(value))[-1])

    def below(self, value: int) -> list[View]:
        """The classes that this one is an arrangement of, nearest first."""
        if value not in self._below:
            views, seen = [View(value)], {value}
            for view in views:
                for enode in self.members[view.value]:
                    if isinstance(enode.node.op, Move) and enode.children[0] not in seen and len(views) < _MAX_VIEWS:
                        seen.add(enode.children[0])
                        views.append(View(enode.children[0], (enode.node.op, *view.moves)))
            self._below[value] = views
        return self._below[value]

    def above(self, value: int) -> list[View]:
        """The classes that are arrangements of this one, nearest first."""
        views, seen = [View(value)], {value}
        for view in views:
            for user, enode in self.users[view.value]:
                if isinstance(enode.node.op, Move) and user not in seen and len(views) < _MAX_VIEWS:
                    seen.add(user)
                    views.append(View(user, (*view.moves, enode.node.op)))
        return views

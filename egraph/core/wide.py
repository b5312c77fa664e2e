"""Left sides of dozens of ops, with any moves between them. As one egglog join they would take too long.

So each op is a small query of its own, which asks that its operands be marked as matching theirs. Answering a match
marks its class in turn, and egglog carries the mark through moves. That matches the left side as if it were a tree.
Whole matches are then read off these rows, where a value that is used twice must be one class.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeAlias

from egraph.core.analyses import CONSTANT, FEEDS_ROUNDING
from egraph.core.moves import ClassIndex, Move, Moved, source_class
from egraph.core.pattern import PatternNode, Variable
from egraph.core.query import Query
from egraph.core.terms import Terms
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import FUNCTIONS
from tensor_ir.ops.table import OP_TABLE
from tensor_ir.walk import post_order

_MAX_STEPS = 4000
"""Of backtracking, for one root."""


@dataclass(eq=False)
class Part:
    """An op of a wide left side, by its name. Without operands it is a variable."""

    kind: str
    operands: tuple[Self, ...] = ()

    def admits(self, node: Node) -> bool:
        """Whether a variable may stand for arrangements of this value."""
        return True

    @cached_property
    def needs(self) -> frozenset[Self]:
        """This part and all that it is computed from."""
        return frozenset(post_order([self], lambda part: part.operands))


Use: TypeAlias = tuple[Part, int]
"""An op, and the position of one of its operands."""


@dataclass(frozen=True)
class PartMatch:
    """An e-node of the class `value`, with its operands in the part's order."""

    value: int
    op: Op
    children: tuple[int, ...]
    sources: tuple[str, ...] = field(compare=False)


@dataclass(frozen=True)
class WideMatch:
    ops: dict[Part, PartMatch] = field(default_factory=dict)
    variables: dict[Part, int] = field(default_factory=dict)
    """For each, the class that all its uses are arrangements of."""
    moves: dict[Use, Moved] = field(default_factory=dict)
    """For each operand that an op computes, the moves since then."""


_Goals: TypeAlias = tuple[tuple[Part, Use | None], ...]
"""Parts still to place, each with its use, unless it is a result."""


class PartQueries:
    """The small queries of one wide left side, and the rows that they gave in one e-graph."""

    def __init__(self, results: Sequence[Part], exact: bool, terms: Terms, marks: Iterator[int]) -> None:
        self._results, self._exact, self._terms = results, exact, terms
        self._marks = {part: next(marks) for part in post_order(results, lambda x: x.operands) if part.operands}
        self._rows: dict[Part, list[tuple[int, bool, Sequence[int]]]] = defaultdict(list)
        self._reported: set[int] = set()
        self.queries: dict[Query, tuple[Part, bool]] = {}
        for part in self._marks:
            operands = [Variable(f"x{i}", mark=self._marks.get(x)) for i, x in enumerate(part.operands)]
            for swapped in (False, True)[: 1 + (part.kind == Dot.kind)]:
                term = PatternNode(_head(part.kind), tuple(operands[:: -1 if swapped else 1]))
                self.queries[Query(term, None, terms.op_id, premises=True)] = part, swapped

    def answer(self, query: Query, cells: Sequence[int]) -> tuple[int, int] | None:
        """The mark that a row earns, and its class."""
        (part, swapped), (value, *children, number), terms = self.queries[query], cells, self._terms
        op, children = terms.enodes[number].node.op, children[:: -1 if swapped else 1]
        if op.name != part.kind or value in children or (swapped and not (isinstance(op, Dot) and op.swapped)):
            return None
        for operand, child in zip(part.operands, children, strict=True):
            if not operand.operands and not operand.admits(terms.value(source_class(terms, child))):
                return None
        self._rows[part].append((number, swapped, children))
        return self._marks[part], value

    def matches(self) -> WideMatches:
        terms, classes, first = self._terms, ClassIndex(self._terms), self._results[0]
        table: dict[Part, dict[int, list[PartMatch]]] = {part: {} for part in self._marks}
        for part, rows in self._rows.items():
            # The oldest e-node comes first, as it stands: that is how the model has it.
            for number, swapped, children in sorted(rows, key=self._age):
                node, value = terms.enodes[number].node, terms.find(number)
                op = node.op
                if swapped and isinstance(op, Dot):
                    op = Dot.of(op.right, op.left, range(op.rank))
                match = PartMatch(value, op, tuple(map(terms.find, children)), node.sources)
                if match not in table[part].setdefault(value, []):
                    table[part][value].append(match)
        moved = (value for value, enodes in classes.members.items() if any(isinstance(x.node.op, Move) for x in enodes))
        new = set(table[first] if first.operands else moved) - self._reported
        self._reported |= new
        roots = [x for x in new if not terms.fact(CONSTANT, x) and (self._exact or not terms.fact(FEEDS_ROUNDING, x))]
        return WideMatches(self._results, terms, classes, table, sorted(roots))

    def _age(self, row: tuple[int, bool, Sequence[int]]) -> tuple[int, bool]:
        number, _, children = row
        return number, self._terms.find(children[0]) != self._terms.find(self._terms.enodes[number].children[0])


def _head(name: str) -> str:
    """The head in a pattern that matches ops of this name, and perhaps others."""
    if name == "convert":
        return "elementwise"
    return name if name in FUNCTIONS or name in OP_TABLE else name.partition("_")[0]


@dataclass
class WideMatches:
    """What a wide rule's function is given. It must be done with this before the e-graph changes."""

    results: Sequence[Part]
    terms: Terms
    classes: ClassIndex
    table: dict[Part, dict[int, list[PartMatch]]]
    """For each op, the classes where all that it needs is there too."""
    roots: list[int]
    """The classes that may hold the first result, and that the rule has not been shown before."""
    stuck: dict[tuple[int, Part, Use | None], WideMatch] = field(default_factory=dict)
    """What had been matched from a root when a part fitted nowhere."""

    def at(self, root: int) -> Iterator[WideMatch]:
        """The matches whose first result is computed in this class, the model's own e-nodes first."""
        first, *others = self.results
        goals: _Goals = tuple((part, None) for part in others)
        if first.operands:
            pending = self._placed(WideMatch(), first, None, [Moved(root)], goals)[::-1]
        else:
            source = source_class(self.terms, root)
            pending = [(WideMatch(variables={first: source}), goals)] * first.admits(self.terms.value(source))
        for _ in range(_MAX_STEPS):
            if not pending:
                return
            found, goals = pending.pop()
            if not goals:
                yield found
            elif states := self._extended(found, *goals[0], goals[1:]):
                pending += reversed(states)
            else:
                self.stuck.setdefault((root, *goals[0]), found)

    def beside(self, part: Part, found: WideMatch) -> list[int]:
        """The other classes that may hold a further result, given the values below it that are matched."""
        known = found.ops.keys() | found.variables.keys()

        def near(part: Part) -> list[int]:
            if part in known:
                return [found.ops[part].value if part.operands else found.variables[part]]
            below = next((near(x) for x in part.operands if not known.isdisjoint(x.needs)), [])
            users = (user for value in below for x in self.classes.above(value) for user in self.classes.users[x.value])
            return list(dict.fromkeys(value for value, enode in users if enode.node.op.name == part.kind))

        taken = {match.value for match in found.ops.values()}
        return [value for value in near(part) if value not in taken]

    def _extended(self, found: WideMatch, part: Part, use: Use | None, rest: _Goals) -> list[tuple[WideMatch, _Goals]]:
        if use is None:
            if part in found.ops or not part.operands:
                return [(found, rest)]
            return self._placed(found, part, None, list(map(Moved, self.beside(part, found))), rest)
        value = found.ops[use[0]].children[use[1]]
        if not part.operands:
            source = source_class(self.terms, value)
            agrees = found.variables.get(part, source) == source
            return [(replace(found, variables={**found.variables, part: source}), rest)] * agrees
        if part in found.ops:
            same = (moved for moved in self.classes.below(value) if moved.value == found.ops[part].value)
            return [(replace(found, moves={**found.moves, use: moved}), rest) for moved in same]
        return self._placed(found, part, use, self.classes.below(value), rest)

    def _placed(
        self, found: WideMatch, part: Part, use: Use | None, places: Sequence[Moved], rest: _Goals
    ) -> list[tuple[WideMatch, _Goals]]:
        goals = (*((operand, (part, position)) for position, operand in enumerate(part.operands)), *rest)
        return [
            (WideMatch({**found.ops, part: match}, found.variables, found.moves | ({use: moved} if use else {})), goals)
            for moved in places
            for match in self.table[part].get(moved.value, ())
        ]

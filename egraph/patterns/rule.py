"""A user's pattern as a rule. Its left side is only its last op, since egglog is slow on a join of forty."""

from collections.abc import Sequence
from dataclasses import dataclass

from egraph.core.rule import Rule, Stage
from egraph.core.terms import Terms
from egraph.patterns.classes import Classes
from egraph.patterns.match import Definition, Match, Matcher
from egraph.patterns.steps import Miss, Step
from tensor_ir.graph import Node
from tensor_ir.ops.elementwise import FUNCTIONS
from tensor_ir.ops.table import OP_TABLE

FAMILY = "pattern"


class Finder:
    """Collects the anchors that egglog reports, follows them, and remembers the outcome for the report."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.places: dict[tuple[str, ...], None] = {}
        """The source nodes of each match."""
        self._has_matched = False
        self._miss: Miss | None = None
        self._anchors: list[Node] = []

    def anchor(self, root: Node) -> None:
        self._anchors.append(root)

    def matches(self, terms: Terms) -> list[Match]:
        """Those at the anchors that are new since the last call."""
        anchors, self._anchors = {terms.add(node) for node in self._anchors}, []
        if not anchors and self._has_matched:
            return []
        matcher = Matcher(self.definition, Classes(terms))
        matches = list(matcher.matches(list(anchors)))
        self._has_matched |= bool(matches)
        if not self._has_matched and (miss := matcher.nearest_miss()):
            self._miss = max(self._miss or miss, miss)
        return matches

    def equations(self, terms: Terms) -> Sequence[tuple[Node, Node]]:
        matches = self.matches(terms)
        self.places.update(dict.fromkeys(match.sources for match in matches))
        return [(terms.value(root), value) for match in matches for root, value in match.values.items()]

    def why_not(self) -> str:
        """How far the nearest attempt got, and what differed."""
        outline, miss = self.definition.outline, self._miss
        last, total = outline.linked_outputs[0].core, len(outline.ops)
        if self._has_matched:
            return "wherever it is found, a pattern that was given before it has taken those nodes"
        if miss is None:
            return f"the model has no {last.kind if last.is_op else 'such move'}, which the pattern ends in"
        near = "".join(f" up to node {source!r}" for source in miss.near[:1])
        found = f"{miss.found} of its {total} ops" if miss.found < total else f"all its {total} ops"
        return f"found {found if total > 1 else 'its outline'}{near}, but {miss.reason}"


@dataclass(frozen=True, eq=False, kw_only=True)
class PatternRule(Rule):
    finder: Finder
    forced: bool
    """Whether every match is taken, before the search. Otherwise matches compete on cost in both stages."""
    required: bool
    """Whether a model without a match is refused."""


def pattern_rule(definition: Definition, *, forced: bool, required: bool, exact: bool) -> PatternRule:
    finder = Finder(definition)
    return PatternRule(
        name=definition.name,
        family=FAMILY,
        identity="a user's pattern",
        patterns=_left_sides(definition.outline.linked_outputs[0].core),
        build=finder.anchor,
        follow=None if forced else finder.equations,
        exact=exact,
        stage=Stage(0) if forced else Stage.BOTH,
        fires=_no_example,
        finder=finder,
        forced=forced,
        required=required,
    )


def _no_example(sketch: object) -> Node:
    raise NotImplementedError("a user's pattern is checked where it matches")


def _left_sides(last: Step) -> tuple[str, ...]:
    if not last.is_op:
        return ("(reshape|transpose|slice|broadcast x)",)
    head = "elementwise" if last.kind == "convert" else last.kind
    if head not in FUNCTIONS and head not in OP_TABLE:
        head = head.partition("_")[0]
    return (f"({head} {' '.join(f'x{position}' for position in range(len(last.operands)))})",)

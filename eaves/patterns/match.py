"""A pattern as a rule. Its left side is the pattern's outline, which egglog matches.

Its guard runs the pattern on the values there, and compares it with the model step by step.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice

from eaves.patterns.definition import JobPattern, RefusedError
from eaves.patterns.forms import Forms, kernel_orders
from eaves.patterns.misses import Miss, described, near_misses
from eaves.patterns.steps import CONSTANT, LITERAL, PatternStep
from eaves.patterns.variants import FAMILY
from egraph.core.moves import unmoved
from egraph.core.rule import Rule, Stage
from egraph.core.terms import Terms
from egraph.core.wide import WideMatch, WideMatches
from tensor_ir.dims import Shape, is_static
from tensor_ir.graph import Node, origin
from tensor_ir.ops.call import NamedCall
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.ops.movement import Broadcast, Reshape, Transpose
from tensor_ir.walk import post_order

_MAX_OUTLINES = 4
_MAX_TRIES = 48
"""For one root: how many matches of the outline are looked at, and how many choices of arguments in all."""


@dataclass(frozen=True, eq=False)
class Match:
    values: dict[int, Node]
    """For each class that holds a result, what replaces it."""
    inner: frozenset[int]
    """The classes that the pattern's ops were found in."""
    sources: tuple[str, ...]


class Finder:
    """Answers the matches of one pattern's outline, and remembers the outcome for the report."""

    def __init__(self, pattern: JobPattern) -> None:
        self.pattern, declared = pattern, pattern.declaration
        self.places: dict[tuple[str, ...], None] = {}
        """The source nodes of each match."""
        self._has_matched = False
        self._misses: list[Miss] = []
        exact = pattern.exact or (declared.replacement is None and pattern.implementation is None)
        # A forced pattern is in no stage: it is applied before the search.
        stage, identity = Stage(0) if declared.forced else Stage.BOTH, "a user's pattern"
        self.rule = Rule(
            pattern.name, FAMILY.name, identity, (), self._equations, exact, stage, wide=pattern.outline.results
        )

    def _equations(self, outlines: WideMatches) -> list[tuple[Node, Node]]:
        matches = self.matches(outlines)
        self.places.update(dict.fromkeys(match.sources for match in matches))
        return [(outlines.terms.value(root), value) for match in matches for root, value in match.values.items()]

    def matches(self, outlines: WideMatches) -> list[Match]:
        classes, matches = outlines.classes, []

        def arrangements(results: Iterable[int]) -> set[int]:
            """Where the same match would only be found again."""
            if not self.pattern.outline.results[0].is_op:
                return set(results)
            return {moved.value for value in results for moved in classes.below(value)}

        ops = ((value, first.node.op) for value, (first, *_) in classes.members.items())
        calls = (value for value, op in ops if isinstance(op, NamedCall) and op.label == self.pattern.name)
        covered = arrangements(result for call in calls for result, _ in classes.users[call])
        for root in outlines.roots:
            if root not in covered and (match := self._match(outlines, root)) and covered.isdisjoint(match.values):
                covered |= arrangements(match.values)
                matches.append(match)
        self._has_matched |= bool(matches)
        if not self._has_matched:
            self._misses += near_misses(self.pattern.outline, outlines)
        self._misses = heapq.nlargest(1, self._misses)
        return matches

    def _match(self, outlines: WideMatches, root: int) -> Match | None:
        tries = _MAX_TRIES
        for found in islice(outlines.at(root), _MAX_OUTLINES):
            for outcome in islice(_Site(self.pattern, outlines, found, root).attempts(), max(tries * 2 // 3, 1)):
                if isinstance(outcome, Match):
                    return outcome
                self._misses.append(outcome)
                tries -= 1
        return None

    def why_not(self) -> str:
        """How far the nearest attempt got, and what differed."""
        if self._has_matched:
            return "wherever it is found, a pattern that was given before it has taken those nodes"
        if self._misses:
            return self._misses[0].told(len(self.pattern.outline.ops))
        last = self.pattern.outline.results[0]
        return f"the model has no {last.kind if last.is_op else 'such move'}, which the pattern ends in"


class _Site:
    """One match of a pattern's outline."""

    def __init__(self, pattern: JobPattern, outlines: WideMatches, found: WideMatch, root: int) -> None:
        self._pattern, self._terms, self._classes, self._found = pattern, outlines.terms, outlines.classes, found
        self._outline, self._near = pattern.outline, self._terms.value(root).sources
        self._choices = {
            x: _candidates(x, self._outline.ops, found, self._terms, root) for x in self._outline.parameters
        }
        self._forms = Forms(pattern.exact)
        self._nodes = {step: self._terms.value(found.variables[step]) for step in self._choices}
        """Each step as the model computes it."""
        self._model: dict[str, list[Node]] = {}
        for step, nodes in self._choices.items():
            for node in (self._nodes[step], *(unmoved(each)[-1] for each in nodes)):
                self._forms.name(node, found.variables[step])
        for step in self._outline.ops:
            operands = [self._operand(step, position) for position in range(len(step.operands))]
            self._nodes[step] = Node(found.ops[step].op, operands, found.ops[step].sources)
            self._model.setdefault(step.kind, []).append(self._nodes[step])

    def _operand(self, step: PatternStep, position: int) -> Node:
        operand = step.operands[position]
        if operand.is_op:
            return self._found.moves[step, position].of(self._nodes[operand])
        chain = unmoved(self._terms.value(self._found.ops[step].children[position]))
        if operand.kind != LITERAL:
            return chain[0]
        # A copy, since a parameter may stand for this very constant, and is then not compared by value.
        return reduce(lambda x, move: Node(move.op, [x]), chain[-2::-1], Node(chain[-1].op))

    def attempts(self) -> Iterator[Match | Miss]:
        """The likeliest arguments first. After a miss, one that leads to the failed step changes."""
        parameters = list(self._choices)
        first = (0,) * len(parameters)
        pending, seen = [((0, False, False, 0), first)] * all(self._choices.values()), {first}
        while pending:
            _, picks = heapq.heappop(pending)
            outcome = self._attempt(
                {step.name: self._choices[step][i] for step, i in zip(parameters, picks, strict=True)}
            )
            yield outcome
            assert isinstance(outcome, Miss)
            failed = self._outline.steps[outcome.checked : outcome.checked + 1]
            for place, step in enumerate(parameters):
                changed = (*picks[:place], picks[place] + 1, *picks[place + 1 :])
                # Once every op agrees, so does the arrangement of each constant.
                feeds = step in failed[0].needs if failed else step.kind != CONSTANT
                if feeds and changed not in seen and changed[place] < len(self._choices[step]):
                    seen.add(changed)
                    direct = any(step in each.operands for each in failed)
                    rank = -outcome.checked, not direct, step.kind == CONSTANT and not direct, sum(changed)
                    heapq.heappush(pending, (rank, changed))

    def _miss(self, checked: int, reason: str) -> Miss:
        return Miss(len(self._outline.ops), checked, reason, self._near)

    def _attempt(self, arguments: dict[str, Node]) -> Match | Miss:
        trace, count = self._pattern.trace(arguments, self._model), len(self._outline.steps)
        for step, own in zip(self._outline.steps, trace.steps, strict=False):
            if own.kind != step.kind:
                return self._miss(step.index, f"at {step.place} the pattern takes other steps at these shapes")
            if own.is_parameter and own.node:
                self._forms.alias(own.node, arguments[own.name])
            elif step in self._found.ops and own.node:
                model = self._nodes[step]
                if self._forms.of(own.node).core != self._forms.of(model).core:
                    reason = f"the pattern has {_written(own.node)}, where the model has {_written(model)}"
                    return self._miss(step.index, f"at {step.place} {reason}")
        if trace.error or len(trace.steps) != count:
            return self._miss(len(trace.steps), trace.error or "the pattern takes other steps at these shapes")
        roots = [self._holding(*pair) for pair in zip(self._outline.outputs, trace.outputs, strict=True)]
        for output, own, holders in zip(self._outline.outputs, trace.outputs, roots, strict=True):
            if not holders and own.node:
                reason = f"the model never arranges the result of {output.place} as the pattern does"
                return self._miss(count, f"{reason}: {_arrangement(own.node)}")
        if self._feeds_itself({value for holders in roots for value in holders}):
            return self._miss(
                count + 1, "one of its results is needed to compute its inputs: fusing would make a cycle"
            )
        sources = tuple(dict.fromkeys(name for step in self._outline.ops for name in self._nodes[step].sources))
        with origin(*(sources or self._near)):
            try:
                results = self._pattern.replace(trace, arguments, self._model)
            except RefusedError as error:
                return self._miss(count + 2, str(error))
            values = {
                value: _in_shape_of(result, self._terms.value(value))
                for result, holders in zip(results, roots, strict=True)
                for value in holders
            }
        return Match(values, frozenset(each.value for each in self._found.ops.values()), sources or self._near)

    def _holding(self, output: PatternStep, own: PatternStep) -> list[int]:
        """The classes with the elements of this output, in any shape. One of them is in the model's graph."""
        core = output.core
        assert own.node is not None
        start = self._found.ops[core].value if core.is_op else self._found.variables[core]
        arranged = [(moved.value, moved.of(self._nodes[core])) for moved in self._classes.above(start)]
        holders = [
            value
            for value, node in arranged
            if self._forms.of(node) == self._forms.of(own.node) and (core.is_op or node.type == own.node.type)
        ]
        return holders if any(not self._terms.enodes[value].rule for value in holders) else []

    def _feeds_itself(self, roots: set[int]) -> bool:
        terms, lowest = self._terms, min(roots)

        def operands(value: int) -> list[int]:
            return [terms.add(x) for x in terms.value(value).inputs] if value > lowest else []

        return not roots.isdisjoint(post_order(self._found.variables.values(), operands))


def _in_shape_of(value: Node, root: Node) -> Node:
    return value if value.shape == root.shape else Node(Reshape(root.shape), [value])


def _arrangement(node: Node) -> str:
    *moves, source = unmoved(node)
    shown = described(source) if source.op.kind == "constant" else str(source.type)
    for move in reversed(moves):
        shown += f" -> {move.op}" if move.op.kind in ("transpose", "slice") else f" -> {move.op.name} to {move.type}"
    return shown


def _written(node: Node) -> str:
    op = node.op.name if isinstance(node.op, Elementwise) and node.op.to is None else str(node.op)
    return f"{op} of ({'; '.join(map(_arrangement, node.inputs))})"


_ABSENT = 8
"""How far a value is taken to be from a use that it is not on the way to."""


def _candidates(
    parameter: PatternStep, ops: list[PatternStep], found: WideMatch, terms: Terms, root: int
) -> list[Node]:
    """The arrangements that a parameter may stand for. Likeliest first: as many moves before each use as it has."""
    distances: dict[Node, dict[int, int]] = defaultdict(dict)
    uses = [(step, position) for step in ops for position, x in enumerate(step.operands) if x is parameter]
    for number, (step, position) in enumerate(uses):
        match = found.ops[step]
        operand = terms.value(match.children[position])
        if (orders := kernel_orders(match.op)) and orders[position] != tuple(range(operand.rank)):
            operand = Node(Transpose(orders[position]), [operand])
        chain = unmoved(operand)
        expected = step.inputs[position].moves + (_implicit(chain) if isinstance(match.op, Elementwise) else 0)
        for depth, node in enumerate(chain):
            distances[node][number] = abs(depth - expected)
    nodes = sorted(distances, key=lambda node: sum(distances[node].values()) - _ABSENT * len(distances[node]))
    nodes = nodes or unmoved(terms.value(root))[:0:-1]
    if not nodes or not isinstance(unmoved(nodes[0])[-1].op, ConstantOp):
        return nodes
    broadcasts = all(isinstance(found.ops[step].op, Elementwise) for step, _ in uses)
    moved = any(step.inputs[position].moves for step, position in uses)
    if broadcasts and not moved:
        nodes = [node for node in nodes if not isinstance(node.op, Broadcast)]
    unfolded = [each for node in nodes for each in _before_folding(node, broadcasts, moved)]
    return [node for node in unfolded if parameter.kind != CONSTANT or all(is_static(x.shape) for x in unmoved(node))]


def _implicit(chain: list[Node]) -> int:
    """How many of these moves an elementwise op makes by itself."""
    if not isinstance(chain[0].op, Broadcast):
        return 0
    return 2 if len(chain) > 2 and _without_leading_ones(chain[1].shape) == chain[2].shape else 1


def _without_leading_ones(shape: Shape) -> Shape:
    return shape[next((axis for axis, dim in enumerate(shape) if dim != 1), len(shape)) :]


def _before_folding(constant: Node, broadcasts: bool, moved: bool) -> list[Node]:
    """The reader folds the moves of a constant, so the usual ones are undone here."""
    own, short = constant.shape, _without_leading_ones(constant.shape)
    bare = tuple(dim for dim in own if dim != 1)
    shapes = (bare, short, own) if moved else (short, own, bare) if broadcasts else (own, short, bare)
    nodes = [constant if shape == own else Node(Reshape(shape), [constant]) for shape in dict.fromkeys(shapes)]
    if moved and (rank := constant.rank) > 1:
        nodes.insert(1, Node(Transpose((*range(rank - 2), rank - 1, rank - 2)), [constant]))
    return nodes

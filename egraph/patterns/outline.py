"""Finding a pattern's ops in the e-graph, whatever moves lie between them.

Only ways that fit on their own are tried together, which is where a value that the pattern uses twice must be one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from egraph.core.analyses import FEEDS_ROUNDING
from egraph.patterns.classes import Classes, View
from egraph.patterns.fits import Fits, Way, described
from egraph.patterns.steps import Miss, Step, Trace

_MAX_STEPS = 4000
"""Of backtracking, for one anchor."""
_BRITTLE = "its result reaches a rounding or a comparison, where only a required pattern may change the last bit"

_Use: TypeAlias = tuple[Step, int]
"""An op, and the position of one of its operands."""
_Goals: TypeAlias = tuple[tuple[Step, _Use | None], ...]
"""Steps still to find, each with its use, unless it is an output."""


@dataclass(frozen=True)
class Found:
    """Where an outline lies in the e-graph."""

    ways: dict[Step, Way]
    sources: dict[Step, int]
    """For each parameter, the class that all its uses are arrangements of."""
    views: dict[_Use, View]
    """For each operand of an op, its class or, if an op computes it, the moves since then."""


_State: TypeAlias = tuple[Found, _Goals]


class Outline:
    def __init__(self, trace: Trace, classes: Classes, exact: bool) -> None:
        self._trace, self._classes, self._fits = trace, classes, Fits(classes, exact)
        self._last = trace.linked_outputs[0].core
        self._miss: Miss | None = None

    def find(self, anchor: int) -> Iterator[Found]:
        """The ways for the pattern's largest output to be computed in this class, the model's own spelling first."""
        others = tuple((output.core, None) for output in self._trace.linked_outputs[1:])
        if self._last.is_op:
            ways = self._fitting(self._last, [View(anchor)])
            pending = [_taken(Found({}, {}, {}), self._last, way, others) for way in reversed(ways)]
        else:
            pending = [(Found({}, {self._last: self._classes.source(anchor)}, {}), others)]
        for _ in range(_MAX_STEPS):
            if not pending:
                return
            found, goals = pending.pop()
            if not goals:
                yield found
            elif use := goals[0][1]:
                pending += reversed(self._with_operand(found, goals[0][0], use, goals[1:], anchor))
            else:
                pending += reversed(self._with_output(found, goals[0][0], goals[1:], anchor))

    def nearest_miss(self) -> Miss | None:
        for value, (enode, *_) in reversed(self._classes.members.items()):
            if self._last.is_op and enode.children and not enode.rule:
                fit = self._fits.lenient(self._last, value, may_be_later=False)
                reason = fit.difference or _BRITTLE * self._classes.terms.fact(FEEDS_ROUNDING, value)
                if fit.ops and reason:
                    self._note(len(fit.ops), reason, self._classes.source(value))
        return self._miss

    def _note(self, found: int, reason: str, anchor: int) -> None:
        if self._miss is None or found > self._miss.found:
            self._miss = Miss(found, 0, reason, self._classes.terms.value(anchor).sources)

    def _fitting(self, step: Step, views: list[View]) -> list[Way]:
        return [way for way in self._fits.ways(step, views) if not self._fits.of_way(step, way).difference]

    def _with_output(self, found: Found, step: Step, rest: _Goals, anchor: int) -> list[_State]:
        if step in found.ways or not step.is_op:
            return [(found, rest)]
        used = {way.view.value for way in found.ways.values()}
        views = [View(value) for value in dict.fromkeys(self._near(step, found)) if value not in used]
        if ways := self._fitting(step, views):
            return [_taken(found, step, way, rest) for way in ways]
        fits = [self._fits.lenient(step, view.value) for view in views]
        for fit in fits:
            self._note(len(fit.ops.union(found.ways)), fit.difference, anchor)
        if not fits:
            self._note(len(found.ways), f"beside them the model has no {step.kind} for {step.place}", anchor)
        return []

    def _with_operand(self, found: Found, step: Step, use: _Use, rest: _Goals, anchor: int) -> list[_State]:
        value = found.ways[use[0]].children[use[1]]
        views = [View(value)]
        if step.is_parameter:
            source = self._classes.source(value)
            views *= found.sources.get(step, source) == source
            found = replace(found, sources={**found.sources, step: source})
        elif step in found.ways:
            views = [view for view in self._classes.below(value) if view.value == found.ways[step].view.value]
        elif step.is_op:
            ways = self._fitting(step, self._classes.below(value))
            return [_taken(_viewed(found, use, way.view), step, way, rest) for way in ways]
        if not views:
            what = repr(step.name) if step.is_parameter else f"the {step.kind} of {step.place}"
            reason = f"at {use[0].place} the pattern uses {what} again, where the model has another value"
            there = {each for each in self._last.needs if each.is_op}.union(found.ways)
            self._note(len(there), f"{reason}: {described(self._classes.terms.value(value))}", anchor)
        return [(_viewed(found, use, view), rest) for view in views]

    def _near(self, step: Step, found: Found) -> list[int]:
        """The classes that may hold a step, given the values below it that have been found."""
        if step in found.ways or step in found.sources:
            return [found.ways[step].view.value if step.is_op else found.sources[step]]
        known = found.ways.keys() | found.sources.keys()
        below = next((self._near(x.core, found) for x in step.operands if not known.isdisjoint(x.needs)), [])
        views = (view for value in dict.fromkeys(below) for view in self._classes.above(value))
        return [user for view in views for user, x in self._classes.users[view.value] if x.node.op.name == step.kind]


def _taken(found: Found, step: Step, way: Way, rest: _Goals) -> _State:
    goals = tuple((operand.core, (step, position)) for position, operand in enumerate(step.operands))
    return replace(found, ways={**found.ways, step: way}), (*goals, *rest)


def _viewed(found: Found, use: _Use, view: View) -> Found:
    return replace(found, views={**found.views, use: view})

"""Saying how far a pattern got where it does not match, and what differed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from eaves.patterns.steps import CONSTANT, PatternStep, Trace
from egraph.core.analyses import FEEDS_ROUNDING
from egraph.core.moves import source_class
from egraph.core.wide import WideMatches
from egraph.rules.constants import elements
from tensor_ir.graph import Node
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import FUNCTIONS
from tensor_ir.ops.leaves import ConstantOp, Parameter
from tensor_ir.types import Array

_ROUNDED = "its result reaches a rounding or a comparison, where only a required pattern may change the last bit"


@dataclass(frozen=True, order=True)
class Miss:
    """Why a pattern does not match at one place. The greater of two got further."""

    found: int
    """How many of the pattern's ops are there."""
    checked: int = 0
    """Where all are, how many steps also agreed in their shapes and attributes."""
    reason: str = field(default="", compare=False)
    near: tuple[str, ...] = field(default=(), compare=False)
    """The source nodes that the pattern's result was looked for at."""

    def told(self, total: int) -> str:
        near = "".join(f" up to node {source!r}" for source in self.near[:1])
        found = f"{self.found} of its {total} ops" if self.found < total else f"all its {total} ops"
        return f"found {found if total > 1 else 'its outline'}{near}, but {self.reason}"


def described(node: Node) -> str:
    if isinstance(node.op, Parameter):
        return f"the input {node.op.label!r}"
    if isinstance(node.op, ConstantOp):
        values = elements(node)
        return f"a constant of {node.type}" if values is None else f"the constant {_shown(values)}"
    return node.op.name + "".join(f" (node {source!r})" for source in node.sources[:1])


def _shown(values: Array) -> str:
    if (values == values.flat[:1]).all() and values.size:
        return str(values.flat[0])
    return f"[{', '.join(map(str, values.flat[:4]))}{', ...' * (values.size > 4)}]"


def near_misses(outline: Trace, matches: WideMatches) -> Iterator[Miss]:
    """Where reading off a match got stuck, and where some of the pattern's ops are in the model."""
    terms, last = matches.terms, outline.results[0]
    diff = _Diff(matches, last)
    for (root, step, use), found in matches.stuck.items():
        assert isinstance(step, PatternStep)
        near, there = terms.value(root).sources, found.ops.keys()
        if use is None:
            fits = [diff.fit(step, value) for value in matches.beside(step, found)]
            for fit in fits or [_Fit(set(), f"beside them the model has no {step.kind} for {step.place}")]:
                yield from [Miss(len(fit.ops | there), 0, fit.difference, near)] if fit.difference else ()
        elif isinstance(user := use[0], PatternStep) and (step in there or not step.is_op):
            what = f"the {step.kind} of {step.place}" if step.is_op else repr(step.name)
            other = described(terms.value(found.ops[user].children[use[1]]))
            reason = f"at {user.place} the pattern uses {what} again, where the model has another value: {other}"
            yield Miss(len(last.ops | there), 0, reason, near)
    for value, (enode, *_) in reversed(matches.classes.members.items()):
        if last.is_op and enode.children and not enode.rule:
            fit = diff.fit(last, value)
            if fit.ops and (reason := fit.difference or _ROUNDED * terms.fact(FEEDS_ROUNDING, value)):
                yield Miss(len(fit.ops), 0, reason, terms.value(source_class(terms, value)).sources)


class _Fit(NamedTuple):
    ops: set[PatternStep]
    """Those that are there."""
    difference: str = ""


class _Diff:
    """Walks down from a class that egglog did not match, to the steps that are the cause."""

    def __init__(self, matches: WideMatches, last: PatternStep) -> None:
        self._matches, self._last = matches, last
        self._fits: dict[tuple[PatternStep, int, bool], _Fit] = {}

    def fit(self, step: PatternStep, value: int, skip: bool = True) -> _Fit:
        """With `skip`, also counts what lies beyond one op that is missing, extra or another."""
        if (key := (step, value, skip)) not in self._fits:
            self._fits[key] = self._fit(*key)
        return self._fits[key]

    def _fit(self, step: PatternStep, value: int, skip: bool) -> _Fit:
        terms, classes = self._matches.terms, self._matches.classes
        source = source_class(terms, value)
        if not step.is_op:
            return _Fit(set(), "" if step.admits(node := terms.value(source)) else _difference(step, node))
        below = [moved.value for moved in classes.below(value)]
        if any(each in self._matches.table[step] for each in below):
            return _Fit(step.ops)
        fits = [self._all(step, order, skip) for each in below for order in self._operands(step, each)]
        if fits:
            best = max(fits, key=lambda fit: len(fit.ops))
            return _Fit({step, *best.ops}, best.difference)
        children = classes.members[source][0].children
        beyond = [self.fit(operand, value, False) for operand in step.operands if skip]
        beyond += [self.fit(step, child, False) for child in children if skip and step is not self._last]
        if skip and len(children) == len(step.operands):
            beyond.append(self._all(step, children, False))
        return _Fit(max((fit.ops for fit in beyond), key=len, default=set()), _difference(step, terms.value(source)))

    def _operands(self, step: PatternStep, value: int) -> Iterator[tuple[int, ...]]:
        for enode in self._matches.classes.members[value]:
            op, children = enode.node.op, enode.children
            if (op.name, len(children)) == (step.kind, len(step.operands)) and value not in children:
                yield children
                if op.swapped if isinstance(op, Dot) else op.name in FUNCTIONS and FUNCTIONS[op.name].commutative:
                    yield children[::-1]

    def _all(self, step: PatternStep, children: Iterable[int], skip: bool) -> _Fit:
        fits = [self.fit(operand, child, skip) for operand, child in zip(step.operands, children, strict=True)]
        return _Fit({op for fit in fits for op in fit.ops}, next((x.difference for x in fits if x.difference), ""))


def _difference(step: PatternStep, node: Node) -> str:
    instead = f"where the model has {described(node)}"
    instead += " (bind it with `constants`)" * (isinstance(node.op, Parameter) and not step.is_op)
    if step.kind == CONSTANT:
        return f"{step.name!r} must be a constant, {instead}"
    wanted = step.kind if step.value is None else "a number" if np.isnan(step.value).any() else _shown(step.value)
    return f"at {step.place} the pattern has {wanted}, {instead}"

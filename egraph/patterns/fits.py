"""How well each step of a pattern fits a class on its own, as if the pattern were a tree and moves were not there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from egraph.patterns.classes import Classes, View
from egraph.patterns.forms import about_equal
from egraph.patterns.steps import CONSTANT, LITERAL, Step
from egraph.rules.constants import elements
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.elementwise import FUNCTIONS, Elementwise
from tensor_ir.ops.leaves import ConstantOp, Parameter
from tensor_ir.types import Array


@dataclass(frozen=True)
class Way:
    """An e-node that an op of the pattern may be, with its operands in the pattern's order."""

    view: View
    op: Op
    children: tuple[int, ...]
    node: Node


@dataclass(frozen=True)
class Fit:
    ops: frozenset[Step] = frozenset()
    """Those that are there."""
    difference: str = ""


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


def _best(fits: Sequence[Fit]) -> Fit:
    return max(fits, key=lambda fit: (not fit.difference, len(fit.ops)))


class Fits:
    def __init__(self, classes: Classes, exact: bool) -> None:
        self._classes, self._exact = classes, exact
        self._strict: dict[tuple[Step, int], Fit] = {}
        self._lenient: dict[tuple[Step, int], Fit] = {}

    def ways(self, step: Step, views: Sequence[View]) -> list[Way]:
        ways = []
        for view in views:
            for enode in self._classes.members[view.value]:
                op, children = enode.node.op, enode.children
                if (op.name, len(children)) != (step.kind, len(step.operands)) or op.regions or view.value in children:
                    continue
                ways.append(Way(view, op, children, enode.node))
                if isinstance(op, Elementwise) and FUNCTIONS[op.function].commutative and len(set(children)) > 1:
                    ways.append(Way(view, op, children[::-1], enode.node))
                elif isinstance(op, Dot) and op.swapped:
                    ways.append(Way(view, Dot.of(op.right, op.left, range(op.rank)), children[::-1], enode.node))
        return ways

    def of_way(self, step: Step, way: Way, fit: Callable[[Step, int], Fit] | None = None) -> Fit:
        parts = [(fit or self.strict)(x.core, value) for x, value in zip(step.operands, way.children, strict=True)]
        difference = next((part.difference for part in parts if part.difference), "")
        return Fit(frozenset([step]).union(*(part.ops for part in parts)), difference)

    def strict(self, step: Step, value: int) -> Fit:
        if (step, value) not in self._strict:
            if not step.is_op:
                fit = Fit(difference=self._leaf_difference(step, value))
            elif ways := self.ways(step, self._classes.below(value)):
                fit = _best([self.of_way(step, way) for way in ways])
            else:
                fit = Fit(difference=f"at {step.place} the pattern has {step.kind}, {self._instead(value)}")
            self._strict[step, value] = fit
        return self._strict[step, value]

    def lenient(self, step: Step, value: int, may_be_later: bool = True) -> Fit:
        """For explaining a miss: also counts what lies beyond one op that is missing, extra or another."""
        strict = self.strict(step, value)
        if not strict.difference or not step.is_op:
            return strict
        if ways := self.ways(step, self._classes.below(value)):
            if (step, value) not in self._lenient:
                self._lenient[step, value] = _best([self.of_way(step, way, self.lenient) for way in ways])
            return self._lenient[step, value]
        children = self._classes.members[self._classes.source(value)][0].children
        beyond = [self.strict(operand.core, value).ops for operand in step.operands]
        beyond += [self.strict(step, child).ops for child in children if may_be_later]
        if len(children) == len(step.operands):
            pairs = zip(step.operands, children, strict=True)
            beyond.append(frozenset[Step]().union(*(self.strict(x.core, child).ops for x, child in pairs)))
        return Fit(max(beyond, key=len), strict.difference)

    def _source_node(self, value: int) -> Node:
        return self._classes.terms.value(self._classes.source(value))

    def _instead(self, value: int) -> str:
        return f"where the model has {described(self._source_node(value))}"

    def _leaf_difference(self, step: Step, value: int) -> str:
        node = self._source_node(value)
        fixed = isinstance(node.op, ConstantOp)
        remedy = " (bind it with `constants`)" * isinstance(node.op, Parameter)
        if step.kind == CONSTANT and not fixed:
            return f"{step.name!r} must be a constant, {self._instead(value)}{remedy}"
        if step.kind == LITERAL and step.value is not None and not (fixed and self._may_equal(step.value, node)):
            wanted = "a number" if np.isnan(step.value).any() else _shown(step.value)
            return f"at {step.place} the pattern has {wanted}, {self._instead(value)}{remedy}"
        return ""

    def _may_equal(self, wanted: Array, constant: Node) -> bool:
        """Arrays are compared once their arrangement is known."""
        if (values := elements(constant)) is None:
            return False
        if wanted.size != 1 or np.isnan(wanted).any():
            return True
        with np.errstate(all="ignore"):
            return about_equal(wanted.astype(constant.dtype), values, self._exact)

"""A pattern as the list of steps that its function takes.

The function runs once without shapes, which gives an outline to look for. It runs again on the values that an
outline was found at, and then each step has its node.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from eaves.patterns.forms import about_equal
from egraph.core.wide import Part
from egraph.rules.constants import elements
from tensor_ir.errors import InvalidOptionError
from tensor_ir.graph import Node
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.types import Array

TENSOR, CONSTANT, LITERAL, MOVE = "a tensor", "a constant", "a literal", "a move"
"""The kinds of step that are not ops. A move is any mix of reshapes, transposes, slices and broadcasts."""


class PatternError(InvalidOptionError):
    """A pattern is malformed, or is required and does not match."""


@dataclass(eq=False)
class PatternStep(Part):
    """Its `kind` is one of those above, or an op's name. Its `operands` are its `inputs` without their moves."""

    inputs: tuple[PatternStep, ...] = ()
    name: str = ""
    """Of a parameter."""
    value: Array | None = None
    """Of a literal. NaN stands for a number that depends on shapes."""
    node: Node | None = None
    place: str = ""
    """The file and the line that took the step."""
    index: int = 0

    @property
    def is_parameter(self) -> bool:
        return self.kind in (TENSOR, CONSTANT)

    @property
    def is_op(self) -> bool:
        return self.kind not in (TENSOR, CONSTANT, LITERAL, MOVE)

    @cached_property
    def core(self) -> PatternStep:
        """The step whose elements this one only moves."""
        return self.operands[0] if self.kind == MOVE else self

    @cached_property
    def moves(self) -> int:
        return self.inputs[0].moves + 1 if self.kind == MOVE else 0

    @cached_property
    def ops(self) -> set[PatternStep]:
        return {step for step in self.needs if step.is_op}

    def admits(self, node: Node) -> bool:
        if self.kind == TENSOR or not isinstance(node.op, ConstantOp):
            return self.kind == TENSOR
        if self.value is None or (values := elements(node)) is None:
            return self.value is None
        if self.value.size != 1 or np.isnan(self.value).any():
            return True  # Arrays are compared once their arrangement is known.
        with np.errstate(all="ignore"):
            return about_equal(self.value.astype(node.dtype), values, exact=False)


@dataclass
class Trace:
    steps: list[PatternStep] = field(default_factory=list)
    outputs: list[PatternStep] = field(default_factory=list)
    error: str = ""
    """Why the function stopped early, at these shapes."""

    @cached_property
    def parameters(self) -> list[PatternStep]:
        return [step for step in self.steps if step.is_parameter]

    @cached_property
    def ops(self) -> list[PatternStep]:
        """Those that an output needs."""
        return [step for step in self.steps if step.is_op and any(step in output.needs for output in self.outputs)]

    @cached_property
    def results(self) -> tuple[PatternStep, ...]:
        """The cores of the largest output, then of each that shares a value with one before it, and of no other."""
        rest, linked = sorted((x.core for x in self.outputs), key=lambda x: -len(x.needs)), list[PatternStep]()
        while near := [x for x in rest if not linked or any(x.needs & each.needs for each in linked)]:
            linked.append(near[0])
            rest.remove(near[0])
        return tuple(linked)


_PACKAGE = str(Path(__file__).parent)


class Recording:
    def __init__(self, model: Mapping[str, Sequence[Node]] | None, ranks: Mapping[int, int] | None = None) -> None:
        """Without `model`, which has the nodes that the pattern's ops were found at, no shape is known."""
        self.trace = Trace()
        self.has_shapes = model is not None
        self.ranks = dict(ranks or {})
        """While there are no shapes: a guess at the rank of each step whose shape was read."""
        self._model = model or {}
        self._counts: Counter[str] = Counter()

    def add(
        self,
        kind: str,
        operands: Sequence[PatternStep],
        make: Callable[..., Node | None],
        name: str = "",
        value: Array | None = None,
    ) -> PatternStep:
        """`make` takes the operands' nodes, and is called only where there are shapes."""
        node = make(*(operand.node for operand in operands)) if self.has_shapes else None
        place = "" if self.has_shapes else _caller()
        self._counts[kind] += 1
        cores, index = tuple(operand.core for operand in operands), len(self.trace.steps)
        self.trace.steps.append(PatternStep(kind, cores, tuple(operands), name, value, node, place, index))
        return self.trace.steps[-1]

    def counterpart(self, kind: str) -> Node | None:
        """The model's node for the op being added: a second conv goes with the pattern's second, or its last."""
        nodes = self._model.get(kind)
        return nodes[min(self._counts[kind], len(nodes) - 1)] if nodes else None


def _caller() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""

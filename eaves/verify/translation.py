"""When even the rule-free translation differs from the original: the nodes at fault.

The translation is built with the results of all nodes as its outputs. Each node of the original then runs on the
translation's own operands, so one pass finds every node that differs, and no error carries over from another.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from eaves.frontends.onnx.structure import captured_values, source_name
from eaves.frontends.onnx_interpreter import Interpreter, Values
from eaves.frontends.source import CannotRunError
from eaves.verify.compare import Comparison
from tensor_ir.errors import EavesError
from tensor_ir.types import is_float
from tensor_ir.walk import post_order

MAX_EXPOSED_BYTES = 1 << 30
"""Of the values that one build of the translation gives."""

Expose = Callable[[Sequence[str]], Callable[[Values], Values]]
"""From names of the original's values to a translation that gives them."""


@dataclass(frozen=True)
class Disagreement:
    node: ir.Node
    problem: str
    resized: bool
    """Whether the shapes differ, and not only the values."""
    upheld: bool = False
    """Whether `onnx.reference` gives what the translation gives."""

    def __str__(self) -> str:
        return f"node {source_name(self.node)!r} ({self.node.op_type}), whose {self.problem}"


class Audit:
    """Of one translation, on one sample. Its methods raise `CannotRunError`."""

    def __init__(
        self, original: Interpreter, inputs: Values, constants: Values, expose: Expose, tolerance: float
    ) -> None:
        self._original, self._inputs, self._expose = original, inputs, expose
        self._all_inputs = {**inputs, **constants}
        self._compare = Comparison(tolerance)
        self._translated: Values = {}
        self._batches: dict[str, list[str]] = {}
        self._floats: set[ir.Node] = set()
        batch, size = list[str](), 0
        for node, results in original.steps(self._all_inputs, {}):
            for name, x in _tensors(node, results).items():
                if (size := size + x.nbytes) > MAX_EXPOSED_BYTES:
                    batch, size = [], x.nbytes
                batch.append(name)
                self._batches[name] = batch
                self._floats.update([node] * is_float(x.dtype))

    def faulty_nodes(self, ask_reference: bool) -> list[Disagreement]:
        """Those that differ on the same operands."""
        found, values = [], dict[str, Any]()
        for node, ours, disagreement in self._steps(values):
            if disagreement:
                found.append(replace(disagreement, upheld=ask_reference and self._upheld(node, values, ours)))
            # Later nodes may not run on a value of the wrong shape.
            if disagreement and disagreement.resized and not found[-1].upheld:
                break
            values.update(ours)
        return found

    def first_to_differ(self) -> Disagreement | None:
        """If no node is faulty, this one magnifies the rounding errors of those before it."""
        return next((disagreement for _, _, disagreement in self._steps({}) if disagreement), None)

    def float_nodes_up_to(self, node: ir.Node) -> list[ir.Node]:
        """All whose rounding reaches this node, and itself."""

        def producers(each: ir.Node) -> list[ir.Node]:
            return [x for value in (*each.inputs, *captured_values(each)) if value and (x := value.producer())]

        return [each for each in post_order([node], producers) if each in self._floats or each is node]

    def _steps(self, values: dict[str, Any]) -> Iterator[tuple[ir.Node, Values, Disagreement | None]]:
        for node, results in self._original.steps(self._all_inputs, values):
            ours = {name: self._value(name) for name in results if name in self._batches}
            theirs = {name: results[name] for name in ours}
            problem = self._compare(ours, theirs).problem
            resized = any(np.shape(ours[name]) != np.shape(theirs[name]) for name in ours)
            yield node, ours, Disagreement(node, problem, resized) if problem else None

    def _value(self, name: str) -> Any:
        if name not in self._translated:
            self._translated = {}
            try:
                run = self._expose(self._batches[name])
            except EavesError as error:
                raise CannotRunError(str(error)) from None
            self._translated = run(self._inputs)
        return self._translated[name]

    def _upheld(self, node: ir.Node, values: Values, ours: Values) -> bool:
        try:
            results = self._original.run(node, values, by_reference=True)
        except CannotRunError:
            return False
        return not self._compare(ours, {name: results[name] for name in ours}).problem


def _tensors(node: ir.Node, results: Mapping[str, Any]) -> dict[str, Any]:
    """The numeric results that the model uses."""
    used = (str(value.name) for value in node.outputs if value.name and (value.uses() or value.is_graph_output()))
    return {name: x for name in used if isinstance(x := results[name], np.ndarray) and x.dtype != object}

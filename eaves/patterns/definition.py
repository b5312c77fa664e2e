"""A declared pattern for one job: runs its functions at each match, and checks what they give."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeVar

from eaves.patterns.pattern import Declaration, Function, checked_seconds, naming
from eaves.patterns.soundness import Candidate, check
from eaves.patterns.steps import PatternError, Recording, Trace
from eaves.patterns.tensor import Tensor
from eaves.patterns.tracing import explained, graph_of, record, tensors
from egraph.core.moves import unmoved
from egraph.cost.estimate import estimate
from egraph.cost.model import CostModel
from egraph.cost.pricing import Pricing
from tensor_ir import build
from tensor_ir.binding import bind_graph
from tensor_ir.errors import UnsupportedModelError
from tensor_ir.evaluate import run
from tensor_ir.fold import derive
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.call import NamedCall, spliced
from tensor_ir.ops.leaves import ConstantOp, Parameter
from tensor_ir.types import Array, TensorType, TupleType, Type
from tensor_ir.weights import Weight

T = TypeVar("T")
_Model = Mapping[str, Sequence[Node]]


class RefusedError(Exception):
    """The pattern is there, but it is not to be replaced."""


@dataclass(frozen=True)
class Setting:
    costs: CostModel
    sample_sizes: Mapping[str, int]
    exact: bool
    runs_jax: bool
    """Whether the target runs implementations."""


@dataclass(frozen=True)
class _Instance:
    """The pattern at the types and the constants of one match."""

    graph: Graph
    weights: dict[str, Weight]
    model: _Model

    @property
    def form(self) -> Hashable:
        return tuple(node.op for node in self.graph.nodes)


class JobPattern:
    def __init__(self, declaration: Declaration, setting: Setting) -> None:
        self.declaration, self._setting = declaration, setting
        self.name, self.outline, self.exact = declaration.name, declaration.outline, setting.exact
        self.implementation = declaration.implementation if setting.runs_jax else None
        self._calls: dict[Hashable, NamedCall] = {}
        self._checked_forms: set[Hashable] = set()

    def trace(self, arguments: Mapping[str, Node], model: _Model) -> Trace:
        """Run the pattern at the arguments' types. `model` has the nodes that its ops were found at, by name."""
        recording, types = Recording(model), {name: node.type for name, node in arguments.items()}
        try:
            return record(self.declaration.function, tensors(recording, self.declaration.parameters, types, {}))
        except Exception as error:  # The function was written for other shapes, and may fail in any way at these.
            return replace(recording.trace, error=f"{explained(error)}, given {_listed(types)}")

    def replace(self, trace: Trace, arguments: Mapping[str, Node], model: _Model) -> list[Node]:
        """What stands for the outputs. Raises `RefusedError` where the pattern does not apply."""
        declared = self.declaration
        weights = {name: _weight(node) for name, node in arguments.items() if declared.parameters[name]}
        instance = _Instance(graph_of(trace), weights, model)
        if (key := (instance.form, *weights.values())) not in self._calls:
            with naming(self.name):
                self._require_guard(instance)
                function = declared.replacement
                self._calls[key] = self._replacement(instance, function) if function else self._composite(instance)
        op, operands = self._calls[key], [_folded(node) for name, node in arguments.items() if name not in weights]
        return build.results(Node(op, operands)) if op.domain or declared.forced else spliced(op.body, operands)

    def _run(self, role: str, function: Callable[[dict[str, Tensor]], T], at: _Instance, sample: bool = False) -> T:
        types = at.graph.input_types
        if sample:
            pricing = Pricing(self._setting.costs, self._setting.sample_sizes)
            types = {name: pricing.sample_type(type_) for name, type_ in types.items()}
        try:
            return function(tensors(Recording(at.model), self.declaration.parameters, types, at.weights))
        except Exception as error:
            # A guard that indexes or unpacks a shape of another rank is just not meant for this match.
            fault = RefusedError if role == "guard" and isinstance(error, IndexError | ValueError) else PatternError
            raise fault(f"its {role} fails {explained(error)}, given {_listed(types)}") from error

    def _require_guard(self, instance: _Instance) -> None:
        guard = self.declaration.guard
        if guard and not self._run("guard", lambda given: bool(guard(**given)), instance):
            raise RefusedError(f"its guard refuses {_listed(instance.graph.input_types)}")

    def _replacement(self, instance: _Instance, function: Function) -> NamedCall:
        graph = graph_of(self._run("replacement", lambda given: record(function, given), instance))
        _require_results(instance.graph, [node.type for node in graph.outputs], "replacement")
        self._check(instance, lambda sizes, inputs: run(bind_graph(graph, sizes), inputs), "replacement")
        body = _closed(graph, instance.weights, build.apply)
        return NamedCall(label=self.name, bodies=(body,), seconds=self._seconds(body))

    def _composite(self, instance: _Instance) -> NamedCall:
        # Unfolded, the constants stay the very weights that a code generator is handed.
        body = _closed(instance.graph, instance.weights, lambda op, *operands: Node(op, operands))
        seconds = self._seconds(body)
        if cost := self.declaration.cost:
            seconds = checked_seconds(self._run("cost", lambda given: cost(**given), instance, sample=True))
        if self.implementation:
            self._check(instance, _as_candidate(self.implementation, instance.graph), "implementation")
        return NamedCall(
            label=self.name,
            domain=self.declaration.domain,
            bodies=(body,),
            constants=tuple(instance.weights.items()),
            seconds=seconds,
            implementation=self.implementation,
        )

    def _seconds(self, body: Graph) -> float:
        try:
            return estimate(body, self._setting.costs, self._setting.sample_sizes).seconds
        except UnsupportedModelError as error:
            raise RefusedError(str(error).partition(", from ")[0]) from None

    def _check(self, instance: _Instance, candidate: Candidate, role: str) -> None:
        constants = {name: weight.load() for name, weight in instance.weights.items()}
        identical = check(instance.graph, candidate, role, constants, brief=instance.form in self._checked_forms)
        self._checked_forms.add(instance.form)
        if self.exact and not identical:
            raise RefusedError(f"its {role} rounds differently, which numerics='exact' forbids")


def _as_candidate(implementation: Callable[..., Any], pattern: Graph) -> Candidate:
    from lowering.to_jax.call import run_implementation  # Target onnx does without JAX.

    def candidate(sizes: Mapping[str, int], inputs: Sequence[Array]) -> list[Array]:
        try:
            results = run_implementation(implementation, dict(zip(pattern.input_types, inputs, strict=True)))
        except Exception as error:
            raise PatternError(f"its implementation fails {explained(error)}") from error
        types = [TensorType(result.dtype, result.shape) for result in results]
        _require_results(bind_graph(pattern, sizes), types, "implementation")
        return results

    return candidate


def _listed(types: Mapping[str, Type]) -> str:
    return ", ".join(f"{name}: {type_}" for name, type_ in types.items())


def _require_results(pattern: Graph, types: Sequence[Type], role: str) -> None:
    wanted, given = TupleType(tuple(node.type for node in pattern.outputs)), TupleType(tuple(types))
    if wanted != given:
        raise PatternError(f"it gives {wanted} in this model, but its {role} gives {given}")


def _weight(node: Node) -> Weight:
    """Of a constant under any moves."""
    *moves, source = unmoved(node)
    assert isinstance(source.op, ConstantOp)
    return reduce(lambda weight, move: derive(move.op, [weight], move.tensor), reversed(moves), source.op.weight)


def _folded(node: Node) -> Node:
    *moves, source = unmoved(node)
    if not isinstance(source.op, ConstantOp):
        return node
    return reduce(lambda value, move: build.apply(move.op, value), reversed(moves), source)


def _closed(graph: Graph, weights: Mapping[str, Weight], apply: Callable[..., Node]) -> Graph:
    """With the constants inside."""

    def copy(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Parameter):
            return build.constant(weights[node.op.label]) if node.op.label in weights else node
        return apply(node.op, *operands)

    closed = graph.rebuild(copy)
    return replace(closed, inputs=tuple(node for node in closed.inputs if isinstance(node.op, Parameter)))

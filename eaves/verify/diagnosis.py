"""After a failed verification: the first value that differs, and the rule behind it.

Each stage's result is compared with its input, value by value, in NumPy. Around the first value that differs, the
rules' equations are then tried in the order in which they were made: until the first false one, every class held
equal values, so that one's rule is to blame. If all of them hold, the fault lies in how the target runs the result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from eaves.frontends.source import Run
from eaves.verify.compare import Comparison, Difference
from eaves.verify.sizes import candidate_sizes
from eaves.verify.stand_ins import evaluate_with_stand_ins
from eaves.verify.values import InputMaker
from egraph.core.rule import Rule
from egraph.core.terms import Equation
from egraph.trace import StageTrace
from tensor_ir import build
from tensor_ir.errors import listed
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.control import GetTupleElement, Opaque, RegionOp
from tensor_ir.ops.foreign import Foreign
from tensor_ir.ops.leaves import Parameter, Random
from tensor_ir.ops.movement import Broadcast
from tensor_ir.types import Array, TensorType
from tensor_ir.walk import post_order

_MAX_TRIED_BYTES = 2 << 30
"""How much the values of the equations that are tried may add up to."""

Inputs = Mapping[str, Any]


class Diagnosis:
    def __init__(
        self, traces: Sequence[StageTrace], rules: Sequence[Rule], tolerance: float, on_target: Callable[[Graph], Run]
    ) -> None:
        """`traces` are those of the search that failed. `on_target` builds any graph as the result was built."""
        self._traces = [trace for trace in traces if trace.kept]
        self._families = {rule.name: rule.family for rule in rules}
        self._compare, self._on_target = Comparison(tolerance), on_target

    def explain(self, samples: Sequence[Inputs]) -> str:
        main = [trace for trace in self._traces if not trace.in_region]
        checks = [
            *(partial(self._in_stage, trace, inputs) for inputs in samples for trace in main),
            *(partial(self._in_region, trace) for trace in self._traces if trace.in_region),
            *(partial(self._on_the_target, trace, inputs) for inputs in samples for trace in main[-1:]),
        ]
        obstacle = ""
        for check in checks:
            try:
                if finding := check():
                    return finding
            except Exception as error:  # These graphs are known to be faulty, and the fallback must still happen.
                obstacle = obstacle or f"the values inside could not all be compared ({error!r:.200})"
        used = dict.fromkeys(self._family(rule) for trace in self._traces for rule in trace.choice.rules)
        return f"{obstacle or 'no single value inside is off by that much'}; the rule families used are {listed(used)}"

    def _in_region(self, trace: StageTrace) -> str | None:
        """On generated values, as what a region is really given changes between iterations."""
        region = trace.graph
        may_not_end = any(isinstance(node.op, RegionOp) and node.op.repeats for node in region.all_nodes())
        if may_not_end or not all(isinstance(type_, TensorType) for type_ in region.input_types.values()):
            return None
        return self._in_stage(trace, InputMaker(region, {}, {}).make(next(candidate_sizes(region, {}, 0), {}), 0))

    def _in_stage(self, trace: StageTrace, inputs: Inputs) -> str | None:
        probe, class_of = Probe(trace.graph, inputs), trace.terms.add
        probe.learn(computed_tensors(trace.graph))
        compared = [*computed_tensors(trace.graph), *trace.graph.outputs]
        wanted = set(map(class_of, compared))
        chosen = {class_of(enode.node): node for node, enode in trace.choice.enodes.items()}
        shared = [number for number in chosen if number in wanted]
        found = dict(zip(shared, probe.values([chosen[number] for number in shared]), strict=True))
        right: set[int] = set()
        for node in (node for node in compared if class_of(node) in found):
            if (difference := self._difference(found[class_of(node)], *probe.values([node]))).problem:
                return self._blame(trace, probe, node, difference, right)
            right.add(class_of(node))
        return None

    def _blame(self, trace: StageTrace, probe: Probe, first: Node, difference: Difference, right: set[int]) -> str:
        worst, largest, spent = None, 0.0, 0
        for equation in _suspects(trace, first, right):
            before, after = probe.values([equation.root, equation.value])
            if (own := self._difference(after, before)).problem:
                return f"{_first(equation.root, own)}, once {self._named(equation.rule)} has rewritten it"
            if own.error > largest:
                worst, largest = equation, own.error
            if (spent := spent + before.nbytes) > _MAX_TRIED_BYTES:
                break
        if worst is None:
            return f"{_first(first, difference)}, but no rule's step before it was found to differ"
        return (
            f"{_first(first, difference)}. No rule's step is off by that much: the largest, {largest:.2g}, "
            f"is that of {self._named(worst.rule)} at {_place(worst.root)}"
        )

    def _on_the_target(self, trace: StageTrace, inputs: Inputs) -> str | None:
        """Each op that a rule built, as the target runs it, against NumPy on the same operands."""
        graph = trace.choice.graph
        nodes, probe = computed_tensors(graph), Probe(graph, inputs)
        probe.known = dict(zip(nodes, self._on_target(exposing(graph, nodes))(inputs).values(), strict=True))
        for node in nodes:
            if (rule := self._builder(node)) and not isinstance(node.op, RegionOp | GetTupleElement):
                difference = self._difference(probe.known[node], *probe.values([Node(node.op, node.inputs)]))
                if difference.problem:
                    return (
                        f"{_first(node, difference)}. The rules hold in NumPy, but the target computes otherwise "
                        f"the {node.op.name} that {self._named(rule)} built"
                    )
        return None

    def _builder(self, node: Node) -> str:
        for trace in reversed(self._traces):
            if enode := trace.choice.enodes.get(node):
                if enode.rule:
                    return enode.rule
                node = enode.node
        return ""

    def _difference(self, actual: Array, expected: Array) -> Difference:
        return self._compare({"": actual}, {"": expected})

    def _family(self, rule: str) -> str:
        return self._families.get(rule, rule)

    def _named(self, rule: str) -> str:
        return f"rule {rule!r} of family {self._family(rule)!r}"


def _suspects(trace: StageTrace, first: Node, right: set[int]) -> list[Equation]:
    """The equations that this value rests on. Those behind values that came out `right` are tried last."""
    class_of = trace.terms.add
    operands: dict[int, list[int]] = defaultdict(list)
    for number, enodes in trace.terms.classes().items():
        operands[number] = [child for enode in enodes for child in enode.children]
    start = [class_of(first), *operands[class_of(first)]]
    near = set(post_order(start, lambda number: () if number in right else operands[number]))
    behind = set(post_order(start, operands.__getitem__))
    tensors = (each for each in trace.terms.equations if isinstance(each.root.type, TensorType))
    suspects = (each for each in tensors if class_of(each.root) in behind)
    return sorted(suspects, key=lambda each: class_of(each.root) not in near)


def _place(node: Node) -> str:
    return f"node {listed(node.sources)}" if node.sources else f"a {node.op.name}"


def _first(node: Node, difference: Difference) -> str:
    how = str(difference.problem).removeprefix("output '' ")
    return f"the first value that differs is that of {_place(node)} ({node.op.name}, {node.type}), which {how}"


def computed_tensors(graph: Graph) -> list[Node]:
    """The values worth looking at, operands first. A broadcast would only repeat its operand, at a price."""
    return [
        node
        for node in graph.nodes
        if isinstance(node.type, TensorType)
        and node not in graph.inputs
        and compact_weight(node) is None
        and not isinstance(node.op, Broadcast)
    ]


def exposing(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """The graph with these values for its outputs."""
    prefix = "_" * max(map(len, graph.input_types), default=0)
    return replace(graph, outputs=tuple(nodes), output_names=tuple(f"{prefix}value{n}" for n in range(len(nodes))))


class Probe:
    """Computes values from the `known` ones, so that checking one rewrite costs only that rewrite."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Any]) -> None:
        self._graph, self._inputs = graph, inputs
        self._draws: dict[Op, Node] = {node.op: node for node in graph.nodes if isinstance(node.op, Random)}
        self.known: dict[Node, Array] = {}

    def values(self, nodes: Sequence[Node]) -> list[Array]:
        """Ops that NumPy cannot run get stand-ins. Raises `CannotRunError`."""
        copies: dict[Node, Node] = {}
        inputs, parameters = dict(self._inputs), list(self._graph.inputs)
        for node in post_order(nodes, lambda node: () if node in self.known else node.inputs):
            if (same := node if node.inputs else self._draws.get(node.op, node)) in self.known:
                label = f"\0{len(parameters)}"
                inputs[label], copies[node] = self.known[same], build.parameter(label, node.type)
                parameters.append(copies[node])
            else:
                op = Opaque(node.op.label, b"", node.type) if isinstance(node.op, Foreign) else node.op
                copies[node] = node if isinstance(op, Parameter) else Node(op, [copies[x] for x in node.inputs])
        cut = exposing(replace(self._graph, inputs=tuple(parameters)), [copies[node] for node in nodes])
        return list(evaluate_with_stand_ins(cut, inputs).values())

    def learn(self, nodes: Sequence[Node]) -> None:
        self.known.update(zip(nodes, self.values(nodes), strict=True))

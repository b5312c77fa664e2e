"""A user's composite: a named op that carries its body."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensor_ir import build
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import require
from tensor_ir.ops.control import GetTupleElement, RegionOp
from tensor_ir.types import TupleType, Type
from tensor_ir.walk import post_order
from tensor_ir.weights import Weight


@dataclass(frozen=True, kw_only=True)
class NamedCall(RegionOp, kind="named_call"):
    """Runs its body on its operands. No rule looks inside, and writers emit it whole.

    In a bundle it may have a second region, which is its implementation and runs in place of the body.
    """

    label: str
    domain: str = ""
    """Empty for a replacement that is only shielded from the rules, and is inlined after the search."""
    constants: tuple[tuple[str, Weight], ...] = ()
    """The weights inside the body that the user named."""
    seconds: float = 0.0
    """What one call is taken to cost."""
    implementation: Callable[..., Any] | None = field(default=None, metadata={"stored": False})
    """A JAX function of the parameters and the constants, by name, that XLA runs in place of the body."""

    @property
    def name(self) -> str:
        return self.label

    @property
    def body(self) -> Graph:
        return self.bodies[0]

    def infer(self, *operands: Type) -> Type:
        results = TupleType(tuple(x.type for x in self.body.outputs))
        for body in self.bodies:
            takes, gives = (TupleType(tuple(x.type for x in side)) for side in (body.inputs, body.outputs))
            require((takes.items, gives) == (operands, results), "{} cannot take {}", self.label, TupleType(operands))
        return results


def spliced(body: Graph, operands: Sequence[Node]) -> list[Node]:
    """The body's outputs, computed from these values in place of its parameters."""
    values = dict(zip(body.inputs, operands, strict=True))
    for node in body.nodes:
        if node not in values:
            values[node] = build.apply(node.op, *(values[operand] for operand in node.inputs))
    return [values[node] for node in body.outputs]


def without_shields(graph: Graph) -> Graph:
    """With the calls that have no domain inlined."""
    if not any(isinstance(node.op, NamedCall) and not node.op.domain for node in graph.all_nodes()):
        return graph
    inlined: dict[Node, list[Node]] = {}

    def copy(node: Node, operands: list[Node]) -> Node:
        op = node.op
        if isinstance(op, GetTupleElement) and node.inputs[0] in inlined:
            return inlined[node.inputs[0]][op.index]
        if not isinstance(op, NamedCall):
            op = op.with_regions([without_shields(region) for region in op.regions])
        elif not op.domain:
            inlined[node] = spliced(op.body, operands)
        return Node(op, operands)

    return graph.rebuild(copy)


def open_graphs(graph: Graph) -> list[Graph]:
    """The graph and the regions inside it, but for the bodies of calls, which each count as one op."""

    def regions(outer: Graph) -> list[Graph]:
        return [region for node in outer.nodes if not isinstance(node.op, NamedCall) for region in node.op.regions]

    return post_order([graph], regions)

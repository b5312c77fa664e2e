"""Loop-invariant code motion."""

from dataclasses import replace

from tensor_ir import build
from tensor_ir.binding import symbols_in
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Trait
from tensor_ir.ops.control import RegionOp
from tensor_ir.ops.movement import Broadcast
from tensor_ir.types import is_integer


def _can_move(node: Node, known_symbols: set[str]) -> bool:
    """A loop may run no iteration at all, so what could fail stays inside."""
    op = node.op
    may_fail = op.has(Trait.MAY_FAIL) and any(is_integer(operand.dtype) for operand in node.inputs)
    return op.foldable and not may_fail and symbols_in((op, node.type)) <= known_symbols


def _invariants(body: Graph, captured: dict[Node, Node], known_symbols: set[str]) -> dict[Node, Node]:
    """For each loop-invariant value that the loop needs, the same value built outside."""
    outside = dict(captured)
    for node in body.nodes:
        movable = compact_weight(node) is not None or _can_move(node, known_symbols)
        if movable and all(operand in outside for operand in node.inputs):
            outside[node] = Node(node.op, [outside[operand] for operand in node.inputs], node.sources)
    needed = [*body.outputs, *(x for node in body.nodes if node not in outside for x in node.inputs)]
    # A broadcast is free where it is used, and would be written out if it were moved.
    sources = (node.inputs[0] if isinstance(node.op, Broadcast) else node for node in needed)
    return {node: outside[node] for node in sources if node in outside and node.inputs}


def hoist_invariants(node: Node) -> Node:
    """The same loop, with what depends only on its captured values computed before it and captured too."""
    op = node.op
    if not isinstance(op, RegionOp) or not op.repeats or not op.captures:
        return node
    known = symbols_in(tuple(operand.type for operand in node.inputs[-op.captures :]))
    hoisted: dict[Node, Node] = {}
    for body in op.bodies:
        captured = dict(zip(body.inputs[-op.captures :], node.inputs[-op.captures :], strict=True))
        hoisted |= _invariants(body, captured, known)
    if not hoisted:
        return node
    bodies = tuple(_with_captures(body, list(hoisted)) for body in op.bodies)
    return Node(
        replace(op, bodies=bodies, captures=op.captures + len(hoisted)), [*node.inputs, *hoisted.values()], node.sources
    )


def _with_captures(body: Graph, values: list[Node]) -> Graph:
    prefix = "invariant"
    while any(label.startswith(prefix) for label in body.input_types):
        prefix += "_"
    parameters = {value: build.parameter(f"{prefix}{index}", value.type) for index, value in enumerate(values)}
    rebuilt = body.rebuild(lambda node, operands: parameters.get(node) or Node(node.op, operands))
    return replace(rebuilt, inputs=(*rebuilt.inputs, *parameters.values()))

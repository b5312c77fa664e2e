"""What a pattern's parameters may stand for, once its ops are found: any arrangement of the value on the way there."""

from collections import defaultdict

from egraph.patterns.classes import Classes, unmoved
from egraph.patterns.forms import kernel_orders
from egraph.patterns.outline import Found
from egraph.patterns.steps import CONSTANT, Step
from tensor_ir.dims import Shape, is_static
from tensor_ir.graph import Node
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.ops.movement import Broadcast, Reshape, Transpose

_ABSENT = 8
"""How far a value is taken to be from a use that it is not on the way to."""


def candidates(parameter: Step, found: Found, classes: Classes, anchor: int) -> list[Node]:
    """Likeliest first: those as many moves before each use as the pattern has."""
    distances: dict[Node, dict[int, int]] = defaultdict(dict)
    uses = [
        (step, position)
        for step in found.ways
        for position, operand in enumerate(step.operands)
        if operand.core is parameter
    ]
    for number, (step, position) in enumerate(uses):
        way = found.ways[step]
        operand = classes.terms.value(way.children[position])
        if (orders := kernel_orders(way.op)) and orders[position] != tuple(range(operand.rank)):
            operand = Node(Transpose(orders[position]), [operand])
        chain = unmoved(operand)
        expected = step.operands[position].moves + (_implicit(chain) if isinstance(way.op, Elementwise) else 0)
        for depth, node in enumerate(chain):
            distances[node][number] = abs(depth - expected)
    nodes = sorted(distances, key=lambda node: sum(distances[node].values()) - _ABSENT * len(distances[node]))
    nodes = nodes or unmoved(classes.terms.value(anchor))[:0:-1]
    if not nodes or not isinstance(unmoved(nodes[0])[-1].op, ConstantOp):
        return nodes
    broadcasts = all(isinstance(found.ways[step].op, Elementwise) for step, _ in uses)
    moved = any(step.operands[position].moves for step, position in uses)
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

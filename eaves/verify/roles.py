"""What each input means, judged by what the graph does with it."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tensor_ir.dims import Dim
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Trait
from tensor_ir.ops.control import RegionOp
from tensor_ir.ops.elementwise import Elementwise
from tensor_ir.ops.indexing import Gather, GatherElements, GatherNd, Scatter
from tensor_ir.types import BOOL, Array, is_float, is_integer

_PENALTY = 1000
"""A factor this large turns `1 - mask` into a bias that hides the padding."""


@dataclass
class Role:
    limits: set[Dim] = field(default_factory=set)
    """As an index, it must stay below each of these."""
    mask: bool = False
    """Whether it is read as true or false."""
    divisor: bool = False
    penalty: bool = False
    """Whether it is multiplied by a huge number."""

    def absorb(self, other: "Role") -> None:
        limits = self.limits | other.limits
        tightest = sorted(limit for limit in limits if isinstance(limit, int))[:1]
        self.limits = {*tightest, *(limit for limit in limits if not isinstance(limit, int))}
        self.mask |= other.mask
        self.divisor |= other.divisor
        self.penalty |= other.penalty


def input_roles(graph: Graph) -> list[Role]:
    """The role of each input, carried back from its uses."""
    roles: dict[Node, Role] = defaultdict(Role)
    for node in reversed(graph.nodes):
        for operand, role in _operand_roles(node, roles[node]):
            roles[operand].absorb(role)
    return [roles[node] for node in graph.inputs]


def _operand_roles(node: Node, role: Role) -> list[tuple[Node, Role]]:
    op, operands = node.op, node.inputs
    match op:
        case Gather() | GatherElements():
            return [(operands[0], role), (operands[1], Role({operands[0].shape[op.axis]}))]
        case GatherNd() | Scatter():
            first, depth = op.batch_rank if isinstance(op, GatherNd) else 0, operands[1].shape[-1]
            assert isinstance(depth, int)
            return [(operands[0], role), (operands[1], Role(set(operands[0].shape[first : first + depth])))]
        case Elementwise():
            return _elementwise_roles(op, node, role)
        case RegionOp():
            # A region's parameters line up with the op's last operands.
            aligned = (zip(operands[::-1], input_roles(body)[::-1], strict=False) for body in op.bodies)
            return [pair for pairs in aligned for pair in pairs]
    return [(operand, role) for operand in operands] if op.has(Trait.MOVES) else []


def _elementwise_roles(op: Elementwise, node: Node, role: Role) -> list[tuple[Node, Role]]:
    first, last = node.inputs[0], node.inputs[-1]
    variable, fixed = (last, _small(first)) if _small(last) is None else (first, _small(last))
    match op.function:
        case "convert":
            weighs = is_integer(first.dtype) and first.dtype.itemsize > 2 and is_float(node.dtype)
            return [(first, role), (first, Role(mask=node.dtype == BOOL or weighs))]
        case "select":
            return [(operand, role) for operand in node.inputs[1:]]
        case "div" | "rem" | "mod":
            return [(last, Role(divisor=True))]
        case "add" if fixed is not None and is_integer(node.dtype):
            limits = (limit - int(fixed.max()) for limit in role.limits)
            # Adding the table's length is how a negative index is wrapped, and leaves no room for any other.
            return [(variable, Role({limit for limit in limits if not isinstance(limit, int) or limit > 0}))]
        case "max" | "min" if fixed is not None and is_integer(node.dtype):
            return [(variable, role)]
        case "sub" if fixed is not None and (fixed == 1).all():
            return [(variable, Role(mask=role.penalty or role.mask or is_integer(node.dtype)))]
        case "mul" if fixed is not None and is_float(node.dtype):
            return [(variable, Role(penalty=bool(np.abs(fixed.astype(float)).min() >= _PENALTY)))]
        case "eq" if fixed is not None:
            return [(variable, Role(mask=bool(((fixed == 0) | (fixed == 1)).all())))]
    return []


def _small(node: Node) -> Array | None:
    weight = compact_weight(node)
    return weight.small if weight is not None and weight.type.size else None

"""Upper bounds on the size of values, which show that no mask can put an infinity or a NaN into them.

One thing is assumed: that the activations which enter a norm are finite.
"""

import math

import numpy as np

from tensor_ir.build import constant
from tensor_ir.dims import Dim, product
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.composite import LayerNorm, RmsNorm
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.types import BOOL, TensorType, is_float, widened
from tensor_ir.walk import post_order

_MOVES = {"transpose", "reshape", "broadcast", "slice", "concat", "pad", "gather", "gather_elements", "gather_nd"}
_NEVER_GROW = {*_MOVES, "select", "neg", "abs", "relu", "max", "min", "clamp", "convert", "tanh", "erf", "sin"}
_FOLLOWED = {*_NEVER_GROW, "add", "sub", "mul", "cos", "dot"}
_LONGEST_AXIS = 2.0**32
_APPLY_MASKS = {"select", "add", "sub", "mul", "pad", "concat", "scatter"}
_REMOVE_MASKS = {"softmax", "attention", "exp", "sigmoid", "tanh"}
_SMALLEST_MASK = 1e4


def _count(dim: Dim) -> float:
    return dim if isinstance(dim, int) else _LONGEST_AXIS


def _is_followed(node: Node) -> bool:
    return isinstance(node.type, TensorType) and is_float(node.dtype) and node.op.name in _FOLLOWED


class Magnitudes:
    def __init__(self) -> None:
        self._bounds: dict[Node, float] = {}
        self._masked: dict[Node, bool] = {}

    def may_be_masked(self, value: Node) -> bool:
        """Whether some elements may hold, or derive from, a huge constant."""
        known = self._masked
        for node in post_order([value], lambda n: [x for x in n.inputs if x not in known]):
            applies = node.op.name in _APPLY_MASKS and any(map(self._is_mask, node.inputs))
            known[node] = node.op.name not in _REMOVE_MASKS and (applies or any(known[x] for x in node.inputs))
        return known[value]

    def _is_mask(self, value: Node) -> bool:
        weight = compact_weight(value)
        return weight is not None and is_float(value.dtype) and not self._bound(constant(weight)) < _SMALLEST_MASK

    def is_finite(self, value: Node) -> bool:
        known = self._bounds
        for node in post_order([value], lambda n: [x for x in n.inputs if x not in known] if _is_followed(n) else ()):
            bound = known[node] if node in known else self._bound(node)
            with np.errstate(over="ignore"):
                fits = bound < math.inf and (not is_float(node.dtype) or np.isfinite(node.dtype.type(bound)))
            known[node] = bound if fits else math.inf
        return known[value] < math.inf

    def _bound(self, node: Node) -> float:
        op = node.op
        if not isinstance(node.type, TensorType):
            return math.inf
        if isinstance(op, ConstantOp):
            values = widened(op.weight.load())
            return float(np.max([abs(float(values.max(initial=0))), abs(float(values.min(initial=0)))]))
        if not is_float(node.dtype):
            return 1 if node.dtype == BOOL else 2.0 ** (8 * node.dtype.itemsize)
        if isinstance(op, LayerNorm | RmsNorm) and op.epsilon > 0:
            return math.sqrt(_count(product(node.shape[axis] for axis in op.axes)))
        if not _is_followed(node):
            return math.inf
        operands = [self._bounds[x] for x in node.inputs if op.name == "convert" or is_float(x.dtype)]
        if math.inf in operands:
            return math.inf
        if isinstance(op, Dot):
            depth = product(node.inputs[0].shape[op.left.index(label)] for label in op.summed)
            return math.prod(operands) * _count(depth)
        if op.name in _NEVER_GROW:
            return max(operands)
        return 1 if op.name == "cos" else math.prod(operands) if op.name == "mul" else sum(operands)

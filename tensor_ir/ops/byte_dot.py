"""The matmul that quantized models are made of."""

from dataclasses import dataclass

import numpy as np

from tensor_ir import build
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.composite import Composite
from tensor_ir.ops.dot import Dot
from tensor_ir.types import INT32, TensorType

INT8 = np.dtype(np.int8)


@dataclass(frozen=True)
class ByteDot(Composite, kind="byte_dot"):
    """A matmul of int8 operands, summed in int32. Kernels for it never widen the operands in memory."""

    arity = 2
    dot: Dot

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.dtype == INT8, "{} needs int8, not {}", self.name, a)
        return TensorType(INT32, self.dot.infer(a, b).shape)

    def expand(self, a: Node, b: Node) -> Node:
        return build.apply(self.dot, build.convert(a, INT32), build.convert(b, INT32))

"""Short-hand for the example graphs that rules declare, and that one test checks at many sizes."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensor_ir import build
from tensor_ir.dims import Dim, static
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.window import Conv, Sweep
from tensor_ir.types import FLOAT32, DType, TensorType


class Sketch:
    """Shapes are words such as "b s 4 h*d". A letter is a size that the test chooses."""

    def __init__(self, sizes: Mapping[str, Dim], generator: np.random.Generator) -> None:
        self._sizes, self._generator = sizes, generator
        self._inputs: list[Node] = []

    def shape(self, words: str) -> tuple[Dim, ...]:
        dims: list[Dim] = []
        for word in words.split():
            dims.append(1)
            for factor in word.split("*"):
                dims[-1] *= int(factor) if factor.isdigit() else self._sizes[factor]
        return tuple(dims)

    def x(self, shape: str, dtype: DType = FLOAT32) -> Node:
        """A new input."""
        self._inputs.append(build.parameter(f"x{len(self._inputs)}", TensorType(dtype, self.shape(shape))))
        return self._inputs[-1]

    def w(self, shape: str, dtype: DType = FLOAT32) -> Node:
        """A new weight."""
        return build.constant(3 * self._generator.standard_normal(static(self.shape(shape))), dtype)

    def reshape(self, x: Node, shape: str) -> Node:
        return build.reshape(x, self.shape(shape))

    def broadcast(self, x: Node, shape: str) -> Node:
        return build.broadcast(x, self.shape(shape))

    def dot(self, equation: str, a: Node, b: Node) -> Node:
        operands, result = equation.split("->")
        left, right = operands.split(",")
        return build.apply(Dot.of(left, right, result), a, b)

    def conv(self, x: Node, kernel: Node, *sweeps: Sweep, groups: int = 1, last: bool = False) -> Node:
        """A convolution with an OIHW kernel, of an NCHW input or, if `last`, an NHWC one."""
        first = tuple(range(x.rank))
        layout = (0, x.rank - 1, *range(1, x.rank - 1)) if last else first
        return build.apply(Conv(sweeps, groups, layout, first), x, kernel)

    def graph(self, outputs: Sequence[Node]) -> Graph:
        return Graph(tuple(self._inputs), tuple(outputs))

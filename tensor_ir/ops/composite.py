"""Ops defined by their expansion, so that a rule can look inside and a writer can emit them whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensor_ir import build
from tensor_ir.evaluate import run
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Op, Trait, require, require_axes
from tensor_ir.types import FLOAT32, Array, TensorType, Type, is_float


@dataclass(frozen=True)
class Composite(Op, kind=None):
    def expand(self, *operands: Any) -> Node:
        raise NotImplementedError

    def body(self, *operands: TensorType) -> Graph:
        parameters = tuple(build.parameter(str(position), type_) for position, type_ in enumerate(operands))
        return Graph(parameters, (self.expand(*parameters),))

    def evaluate(self, *operands: Array) -> Any:
        return run(self.body(*(TensorType(x.dtype, x.shape) for x in operands)), operands)[0]

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        nodes = self.body(*operands).nodes
        return sum(node.op.flops(node.tensor, *(operand.tensor for operand in node.inputs)) for node in nodes)


def _in_full_precision(x: Node) -> Node:
    return build.convert(x, FLOAT32) if x.dtype.itemsize < 4 else x


@dataclass(frozen=True)
class OverAxes(Composite, kind=None):
    """Rescales its operand by statistics over `axes`, which narrow floats take in float32."""

    axes: tuple[int, ...]

    def transposed(self, perm: Sequence[int]) -> Op:
        return replace(self, axes=tuple(sorted(map(perm.index, self.axes))))

    def infer(self, x: TensorType) -> Type:
        require_axes(self.axes, x)
        require(is_float(x.dtype), "{} needs floats, not {}", self.name, x)
        return x


@dataclass(frozen=True)
class Softmax(OverAxes, kind="softmax"):
    traits = Trait.ABSORBS_MASK

    def parts(self, x: Node) -> tuple[Node, Node]:
        """The numerator and its sum."""
        raised = build.call("exp", build.sub(x, build.reduce("max", x, self.axes)))
        return raised, build.reduce("sum", raised, self.axes)

    def expand(self, x: Node) -> Node:
        raised, total = self.parts(_in_full_precision(x))
        return build.convert(build.div(raised, total), x.dtype)


@dataclass(frozen=True)
class LogSoftmax(OverAxes, kind="log_softmax"):
    def expand(self, x: Node) -> Node:
        wide = _in_full_precision(x)
        shifted = build.sub(wide, build.reduce("max", wide, self.axes))
        # The sum is taken less the 1 that the largest element gives, which would round away the smallest shares.
        peaks = build.convert(build.call("eq", shifted, 0), wide.dtype)
        others = build.reduce("sum", build.sub(build.call("exp", shifted), peaks), self.axes)
        excess = build.add(others, build.sub(build.reduce("sum", peaks, self.axes), 1))
        return build.convert(build.sub(shifted, build.call("log1p", excess)), x.dtype)


@dataclass(frozen=True)
class RmsNorm(OverAxes, kind="rms_norm"):
    """x / sqrt(mean(x * x) + epsilon), without a weight."""

    epsilon: float

    def expand(self, x: Node) -> Node:
        wide = _in_full_precision(x)
        power = build.add(build.reduce("mean", build.mul(wide, wide), self.axes), self.epsilon)
        return build.convert(build.mul(wide, build.call("rsqrt", power)), x.dtype)


@dataclass(frozen=True)
class LayerNorm(OverAxes, kind="layer_norm"):
    """The RMS norm of x - mean(x), without a weight or a bias."""

    epsilon: float

    def expand(self, x: Node) -> Node:
        wide = _in_full_precision(x)
        centred = build.sub(wide, build.reduce("mean", wide, self.axes))
        # The mean's rounding error is all that is left of equal values, and a small epsilon would magnify it.
        error = build.reduce("mean", centred, self.axes)
        power = build.add(build.reduce("mean", build.mul(centred, centred), self.axes), self.epsilon)
        return build.convert(build.mul(build.sub(centred, error), build.call("rsqrt", power)), x.dtype)

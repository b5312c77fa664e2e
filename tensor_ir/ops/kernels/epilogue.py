"""What a kernel does to each tile of its result before it stores it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensor_ir.build import add, call, mul
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.composite import Composite
from tensor_ir.types import FLOAT32, TensorType


def _clip(x: Node, low: float, high: float) -> Node:
    return call("relu", x) if (low, high) == (0, math.inf) else call("clamp", x, low, high)


ACTIVATIONS: dict[str, Callable[[Node, float, float], Node]] = {
    "": lambda x, *_: x,
    "clip": _clip,
    "gelu": lambda x, *_: call("gelu", x),
    "gelu_tanh": lambda x, *_: call("gelu_tanh", x),
    "silu": lambda x, alpha, _: mul(x, call("sigmoid", x if alpha == 1 else mul(x, alpha))),
    "hard_swish": lambda x, alpha, beta: mul(x, call("clamp", add(mul(x, alpha), beta), 0, 1)),
    "leaky_relu": lambda x, alpha, _: call("select", call("lt", x, 0), mul(x, alpha), x),
    "sigmoid": lambda x, *_: call("sigmoid", x),
}
"""Each takes the epilogue's `alpha` and `beta`. The C++ knows them, and the joins, by their order here."""
JOINS = ("", "add_before", "add_after", "mul_after")


@dataclass(frozen=True)
class Epilogue:
    """activation(x * scale + bias), joined with another tensor before or after the activation.

    Its operands, as far as it has them, are the scale and the bias, both along the last axis, and that tensor.
    """

    stored_as = "Epilogue"
    scale: bool = False
    bias: bool = False
    join: str = ""
    activation: str = ""
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def arity(self) -> int:
        return self.scale + self.bias + bool(self.join)

    def check(self, result: TensorType, operands: tuple[TensorType, ...]) -> None:
        require(self.activation in ACTIVATIONS and self.join in JOINS, "{} is not known", self)
        vector = result.with_shape(result.shape[-1:])
        wanted = (vector,) * (self.scale + self.bias) + (result,) * bool(self.join)
        require(operands == wanted, "{} on {} cannot take {}", self, result, operands)

    def expand(self, x: Node, *operands: Node) -> Node:
        x = mul(x, operands[0]) if self.scale else x
        x = add(x, operands[self.scale]) if self.bias else x
        x = add(x, operands[-1]) if self.join == "add_before" else x
        x = ACTIVATIONS[self.activation](x, self.alpha, self.beta)
        return call(self.join[:3], x, operands[-1]) if self.join.endswith("after") else x


@dataclass(frozen=True)
class Kernel(Composite, kind=None):
    """It computes in float32."""

    arity = None
    foldable = False


@dataclass(frozen=True)
class KernelWithEpilogue(Kernel, kind=None):
    """The epilogue's operands come after its own."""

    epilogue: Epilogue = field(default=Epilogue(), kw_only=True)

    def infer_core(self, *operands: Any) -> TensorType:
        raise NotImplementedError

    def expand_core(self, *operands: Any) -> Node:
        raise NotImplementedError

    def infer(self, *operands: TensorType) -> TensorType:
        own = len(operands) - self.epilogue.arity
        result = self.infer_core(*operands[:own])
        require(result.dtype == FLOAT32 and result.rank, "{} cannot give {}", self.name, result)
        self.epilogue.check(result, operands[own:])
        return result

    def expand(self, *operands: Node) -> Node:
        own = len(operands) - self.epilogue.arity
        return self.epilogue.expand(self.expand_core(*operands[:own]), *operands[own:])

"""Functions applied element by element to operands of one shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_ir.ops.base import Op, Trait, require
from tensor_ir.types import BOOL, Array, DType, TensorType, Type, is_float, widened


@dataclass(frozen=True)
class Function:
    arity: int
    evaluate: Callable[..., Any]
    flops: int = 1
    """Roughly the vector instructions that one element takes."""
    traits: Trait = Trait.NONE
    predicate: bool = False
    commutative: bool = False


def _erf(x: Array) -> Array:
    from scipy.special import erf  # Slow to import, and rarely needed.

    return np.asarray(erf(x))


def _divide(a: Array, b: Array) -> Any:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    if is_float(a.dtype):
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _gelu_tanh(x: Array) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


_ROUNDS = Trait.ROUNDS | Trait.DECIDES

FUNCTIONS: dict[str, Function] = {
    "neg": Function(1, np.negative, traits=Trait.NEVER_GROWS),
    "abs": Function(1, np.abs, traits=Trait.NEVER_GROWS),
    "sign": Function(1, np.sign, 2, traits=_ROUNDS),
    "floor": Function(1, np.floor, traits=_ROUNDS),
    "ceil": Function(1, np.ceil, traits=_ROUNDS),
    "round": Function(1, np.rint, traits=_ROUNDS),  # Halves go to the even neighbour.
    "not": Function(1, np.invert),  # Bitwise on integers, like "and", "or" and "xor".
    "relu": Function(1, lambda x: np.maximum(x, 0), traits=Trait.NEVER_GROWS),
    "reciprocal": Function(1, lambda x: 1 / x, 6),
    "sqrt": Function(1, np.sqrt, 6),
    "rsqrt": Function(1, lambda x: 1 / np.sqrt(x), 6),
    "exp": Function(1, np.exp, 16, traits=Trait.ABSORBS_MASK),
    "expm1": Function(1, np.expm1, 30),
    "log": Function(1, np.log, 24),
    "log1p": Function(1, np.log1p, 30),
    "tanh": Function(1, np.tanh, 16, traits=Trait.NEVER_GROWS | Trait.ABSORBS_MASK),
    "sigmoid": Function(1, lambda x: 1 / (1 + np.exp(-x)), 22, traits=Trait.ABSORBS_MASK),
    "erf": Function(1, _erf, 20),
    "gelu": Function(1, lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))), 22),
    "gelu_tanh": Function(1, _gelu_tanh, 22),
    "sin": Function(1, np.sin, 80, traits=Trait.NEVER_GROWS | Trait.PERIODIC),
    **{name: Function(1, getattr(np, name), 80, traits=Trait.PERIODIC) for name in ("cos", "tan")},
    **{
        name: Function(1, getattr(np, name), 80)
        for name in ("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
    },
    "zero_if_nan": Function(1, lambda x: np.where(np.isnan(x), 0, x), 2),
    "is_nan": Function(1, np.isnan, traits=Trait.DECIDES, predicate=True),
    "add": Function(2, np.add, traits=Trait.APPLIES_MASK, commutative=True),
    "sub": Function(2, np.subtract, traits=Trait.APPLIES_MASK),
    "mul": Function(2, np.multiply, traits=Trait.APPLIES_MASK, commutative=True),
    "div": Function(2, _divide, 6, traits=Trait.MAY_FAIL),  # Integers truncate toward zero.
    "rem": Function(2, np.fmod, 40, traits=Trait.ROUNDS | Trait.MAY_FAIL),  # The dividend's sign.
    "mod": Function(2, np.mod, 40, traits=Trait.ROUNDS | Trait.MAY_FAIL),  # The divisor's sign.
    "pow": Function(2, _power, 80),
    "max": Function(2, np.maximum, traits=Trait.NEVER_GROWS, commutative=True),
    "min": Function(2, np.minimum, traits=Trait.NEVER_GROWS, commutative=True),
    "and": Function(2, np.bitwise_and, commutative=True),
    "or": Function(2, np.bitwise_or, commutative=True),
    "xor": Function(2, np.bitwise_xor, commutative=True),
    "shift_left": Function(2, np.left_shift),
    "shift_right": Function(2, np.right_shift),
    "eq": Function(2, np.equal, traits=_ROUNDS, predicate=True, commutative=True),
    "lt": Function(2, np.less, traits=_ROUNDS, predicate=True),
    "le": Function(2, np.less_equal, traits=_ROUNDS, predicate=True),
    "gt": Function(2, np.greater, traits=_ROUNDS, predicate=True),
    "ge": Function(2, np.greater_equal, traits=_ROUNDS, predicate=True),
    "select": Function(3, np.where, traits=Trait.NEVER_GROWS | Trait.APPLIES_MASK),
    "clamp": Function(3, lambda x, low, high: np.minimum(np.maximum(x, low), high), 2, traits=Trait.NEVER_GROWS),
    "convert": Function(1, lambda x: x, traits=Trait.NEVER_GROWS),
}


@dataclass(frozen=True)
class Elementwise(Op, kind="elementwise"):
    """One of `FUNCTIONS`. Only "convert" has `to`, its result's dtype."""

    arity = None
    function: str
    to: DType | None = None

    @property
    def name(self) -> str:
        return self.function

    def has(self, trait: Trait) -> bool:
        truncates = self.to is not None and not is_float(self.to)
        return trait in FUNCTIONS[self.function].traits | (_ROUNDS if truncates else Trait.NONE)

    def transposed(self, perm: Sequence[int]) -> Op:
        return self

    def infer(self, *operands: TensorType) -> Type:
        function = FUNCTIONS[self.function]
        require(len(operands) == function.arity, "{} takes {} operands", self.function, function.arity)
        last = operands[-1]
        for position, operand in enumerate(operands[:-1]):
            wanted = TensorType(BOOL, last.shape) if self.function == "select" and position == 0 else last
            require(operand == wanted, "{} cannot combine {} with {}", self.function, operand, last)
        if self.to is not None:
            return TensorType(self.to, last.shape)
        return TensorType(BOOL, last.shape) if function.predicate else last

    def evaluate(self, *operands: Array) -> Any:
        return FUNCTIONS[self.function].evaluate(*map(widened, operands))

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return FUNCTIONS[self.function].flops * result.size


@dataclass(frozen=True)
class Bitcast(Op, kind="bitcast"):
    """The same bits, read as another type of the same width."""

    to: DType

    def infer(self, x: TensorType) -> Type:
        require(x.dtype.itemsize == self.to.itemsize, "cannot read {} as {}", x, self.to)
        return TensorType(self.to, x.shape)

    def evaluate(self, x: Array) -> Array:
        return x.view(self.to)

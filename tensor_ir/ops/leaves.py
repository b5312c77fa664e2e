"""Ops without operands."""

from dataclasses import dataclass

import numpy as np

from tensor_ir.dims import Dim, Shape, product, static
from tensor_ir.ops.base import Op, Trait, require
from tensor_ir.types import Array, DType, TensorType, Type
from tensor_ir.weights import Weight


@dataclass(frozen=True)
class Parameter(Op, kind="parameter"):
    """An input of a graph. Its label is unique there."""

    arity = 0
    traits = Trait.FREE
    foldable = False
    label: str
    type: Type

    def infer(self) -> Type:
        return self.type


@dataclass(frozen=True)
class ConstantOp(Op, kind="constant"):
    arity = 0
    traits = Trait.FREE
    foldable = False
    weight: Weight

    def infer(self) -> Type:
        return self.weight.type

    def evaluate(self) -> Array:
        return self.weight.load()


@dataclass(frozen=True)
class DimValues(Op, kind="dim_values"):
    """A tensor whose elements, in row-major order, are dims."""

    arity = 0
    values: tuple[Dim, ...]
    type: TensorType

    def infer(self) -> Type:
        require(product(self.type.shape) == len(self.values), "{} dims do not fill {}", len(self.values), self.type)
        return self.type

    def evaluate(self) -> Array:
        return np.array(static(self.values), np.int64).reshape(static(self.type.shape))


@dataclass(frozen=True)
class Iota(Op, kind="iota"):
    """0, 1, ..., length - 1."""

    arity = 0
    length: Dim
    dtype: DType

    def infer(self) -> Type:
        return TensorType(self.dtype, (self.length,))

    def evaluate(self) -> Array:
        return np.arange(*static([self.length]))


@dataclass(frozen=True)
class Random(Op, kind="random"):
    """Fresh draws on every run: "uniform" in [0, 1), or standard "normal".

    `serial` is unique in a model, so that two draws are never equal ops.
    """

    arity = 0
    traits = Trait.RANDOM
    foldable = False
    distribution: str
    shape: Shape
    dtype: DType
    serial: int

    def infer(self) -> Type:
        require(self.distribution in ("uniform", "normal"), "unknown distribution {}", self.distribution)
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> Array:
        generator = np.random.default_rng()
        draw = generator.random if self.distribution == "uniform" else generator.standard_normal
        return np.asarray(draw(static(self.shape)))

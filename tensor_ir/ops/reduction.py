"""Ops that combine the elements along axes. All keep the rank, so that one permutation fits both sides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensor_ir.dims import Dim, Shape, at_most, static
from tensor_ir.ops.base import Op, Trait, require, require_axes
from tensor_ir.types import BOOL, INT64, Array, DType, TensorType, Type, is_float, widened

_REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def neutral_element(reducer: str, dtype: DType) -> float:
    """What reducing no elements gives."""
    if reducer in ("sum", "prod"):
        return int(reducer == "prod")
    if dtype == BOOL:
        return reducer == "min"
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if reducer == "max" else high


def reduce_array(reducer: str, x: Array, axes: tuple[int, ...]) -> Array:
    x = widened(x)
    initial = neutral_element(reducer, x.dtype)
    return np.asarray(_REDUCERS[reducer].reduce(x, axes, x.dtype, keepdims=True, initial=initial))


def collapsed(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))


@dataclass(frozen=True)
class _AlongAxes(Op, kind=None):
    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return operands[0].size


@dataclass(frozen=True)
class Reduce(_AlongAxes, kind="reduce"):
    """The "sum", "prod", "max", "min" or, for floats, "mean" over the axes."""

    reducer: str
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"reduce_{self.reducer}"

    def transposed(self, perm: Sequence[int]) -> Op:
        return replace(self, axes=tuple(sorted(map(perm.index, self.axes))))

    def infer(self, x: TensorType) -> Type:
        require_axes(self.axes, x)
        require(self.reducer in _REDUCERS or (self.reducer == "mean" and is_float(x.dtype)), "{} on {}", self, x)
        return x.with_shape(collapsed(x.shape, self.axes))

    def evaluate(self, x: Array) -> Any:
        if self.reducer == "mean":
            return reduce_array("sum", x, self.axes) / np.prod([x.shape[axis] for axis in self.axes])
        return reduce_array(self.reducer, x, self.axes)


@dataclass(frozen=True)
class ArgReduce(_AlongAxes, kind="arg_reduce"):
    """The position of the first "max" or "min"."""

    traits = Trait.DECIDES
    reducer: str
    axis: int

    def transposed(self, perm: Sequence[int]) -> Op:
        return replace(self, axis=perm.index(self.axis))

    def infer(self, x: TensorType) -> Type:
        require_axes([self.axis], x)
        require(self.reducer in ("max", "min"), "{} on {}", self, x)
        require(x.shape[self.axis] != 0, "axis {} of {} is empty", self.axis, x)
        return TensorType(INT64, collapsed(x.shape, (self.axis,)))

    def evaluate(self, x: Array) -> Any:
        return (np.argmax if self.reducer == "max" else np.argmin)(widened(x), self.axis, keepdims=True)


@dataclass(frozen=True)
class Cumulative(_AlongAxes, kind="cumulative"):
    """The running "sum", "prod", "max" or "min", each element included in its own."""

    reducer: str
    axis: int

    def transposed(self, perm: Sequence[int]) -> Op:
        return replace(self, axis=perm.index(self.axis))

    def infer(self, x: TensorType) -> Type:
        require_axes([self.axis], x)
        require(self.reducer in _REDUCERS, "{} on {}", self, x)
        return x

    def evaluate(self, x: Array) -> Any:
        return _REDUCERS[self.reducer].accumulate(widened(x), self.axis)


@dataclass(frozen=True)
class ArgSort(Op, kind="arg_sort"):
    """The positions that sort an axis. Equal elements keep their order in both directions."""

    traits = Trait.DECIDES
    axis: int
    descending: bool = False

    def infer(self, x: TensorType) -> Type:
        require_axes([self.axis], x)
        return TensorType(INT64, x.shape)

    def evaluate(self, x: Array) -> Any:
        if not self.descending:
            return np.argsort(widened(x), self.axis, kind="stable")
        backwards = np.argsort(np.flip(widened(x), self.axis), self.axis, kind="stable")
        return x.shape[self.axis] - 1 - np.flip(backwards, self.axis)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 100 * result.size


@dataclass(frozen=True)
class TopK(_AlongAxes, kind="top_k"):
    """The first `count` positions that `ArgSort` gives."""

    traits = Trait.DECIDES
    axis: int
    count: Dim
    descending: bool = True

    def infer(self, x: TensorType) -> Type:
        require_axes([self.axis], x)
        fits = not at_most(self.count, -1) and not at_most(x.shape[self.axis] + 1, self.count)
        require(fits, "cannot take {} elements of axis {} of {}", self.count, self.axis, x)
        return TensorType(INT64, (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :]))

    def evaluate(self, x: Array) -> Any:
        return ArgSort(self.axis, self.descending).evaluate(x).take(range(*static([self.count])), self.axis)

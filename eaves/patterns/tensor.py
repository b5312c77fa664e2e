"""The values that patterns compute with. They follow NumPy, broadcasting included."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from eaves.patterns.steps import LITERAL, MOVE, PatternError, PatternStep, Recording
from tensor_ir import build
from tensor_ir.dims import Dim, Shape, SymbolicDim, exact_quotient, is_static, product
from tensor_ir.errors import TypeRuleError
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.types import FLOAT32, DType, is_float
from tensor_ir.weights import Weight

Operand: TypeAlias = "Tensor | float | NDArray[Any] | np.generic"
"""A number or an array takes the dtype of the tensor beside it. In a pattern it matches a constant of that value."""
Axes: TypeAlias = int | Sequence[int]
_Index: TypeAlias = int | slice | EllipsisType | None


def _binary(function: str, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        return elementwise(function, other, self) if swapped else elementwise(function, self, other)

    return method


class Tensor:
    """A value of the model. As a pattern's parameter it matches any."""

    __array_ufunc__ = None  # So that `array * tensor` comes here.

    def __init__(self, recording: Recording, step: PatternStep) -> None:
        self._recording, self._step = recording, step

    @property
    def shape(self) -> tuple[Any, ...]:
        """Integers, and for dynamic dims expressions that take `+`, `-`, `*`, `//` and `==`."""
        if self._step.node is None:
            return (math.nan,) * self._recording.ranks.setdefault(self._step.index, 1)
        return self._step.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return FLOAT32 if self._step.node is None else self._step.node.dtype

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swapped=True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __and__, __or__ = _binary("and"), _binary("or")

    def __neg__(self) -> Tensor:
        return elementwise("neg", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __invert__(self) -> Tensor:
        return elementwise("not", self)

    def __matmul__(self, other: Operand) -> Tensor:
        return apply("dot", [self, other], build.matmul)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return apply("dot", [other, self], build.matmul)

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> Tensor:
        return apply(MOVE, [self], lambda x: indexed(x, index if isinstance(index, tuple) else (index,)))

    def __bool__(self) -> NoReturn:
        raise PatternError("a Tensor has no truth value: use where(), or test a Constant's .value in the guard")

    def __iter__(self) -> NoReturn:
        raise PatternError("a Tensor cannot be iterated: use split(), or index it")

    def astype(self, dtype: DTypeLike) -> Tensor:
        return apply("convert", [self], lambda x: build.convert(x, dtype))

    def reshape(self, *shape: Any) -> Tensor:
        """Takes sizes, of which one may be -1, or one sequence of them."""
        return apply(MOVE, [self], lambda x: build.reshape(x, resolved_shape(_unpacked(shape), x.shape)))

    def transpose(self, *axes: Any) -> Tensor:
        """Without axes, reverses them all."""

        def make(x: Node) -> Node:
            return build.transpose(x, [axis_of(axis, x.rank) for axis in _unpacked(axes)] or range(x.rank)[::-1])

        return apply(MOVE, [self], make)

    def swapaxes(self, first: int, second: int) -> Tensor:
        def make(x: Node) -> Node:
            a, b = axis_of(first, x.rank), axis_of(second, x.rank)
            return build.transpose(x, ({a: b, b: a}.get(axis, axis) for axis in range(x.rank)))

        return apply(MOVE, [self], make)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def sum(self, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
        return _reduced("sum", self, axis, keepdims)

    def mean(self, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
        return _reduced("mean", self, axis, keepdims)

    def max(self, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
        return _reduced("max", self, axis, keepdims)

    def min(self, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
        return _reduced("min", self, axis, keepdims)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._step.node.type if self._step.node else '?'})"


class Constant(Tensor):
    """As a pattern's parameter, matches only a constant of the model: never an input, even one with a default."""

    def __init__(self, recording: Recording, step: PatternStep, weight: Weight | None) -> None:
        super().__init__(recording, step)
        self._weight = weight

    @property
    def value(self) -> NDArray[Any]:
        """For guards, replacements and costs. Read-only."""
        if self._weight is None:
            raise PatternError("the pattern itself cannot read a Constant's value: test it in the guard, `where`")
        array = np.asarray(self._weight.load()).view()
        array.flags.writeable = False
        return array


def _unpacked(items: Sequence[Any]) -> Sequence[Any]:
    return items[0] if len(items) == 1 and isinstance(items[0], Sequence) else items


def _reduced(reducer: str, x: Tensor, axis: Axes | None, keepdims: bool) -> Tensor:
    def axes(x: Node) -> tuple[int, ...]:
        return tuple(range(x.rank)) if axis is None else axes_of(axis, x.rank)

    kept = apply(f"reduce_{reducer}", [x], lambda x: build.reduce(reducer, x, axes(x)))
    return kept if keepdims else apply(MOVE, [kept], lambda x: build.squeeze(x, axes(x)))


def step_of(x: Tensor) -> PatternStep:
    return x._step


def recording_of(operands: Sequence[object]) -> Recording:
    recordings = {operand._recording for operand in operands if isinstance(operand, Tensor)}
    if len(recordings) != 1:
        raise PatternError("an op needs a Tensor among its operands, and all from one call: compute numbers in NumPy")
    return recordings.pop()


def apply(kind: str, operands: Sequence[Operand], make: Callable[..., Node], dtype: DType | None = None) -> Tensor:
    """Take one step. Numbers and arrays get `dtype`, or else that of the last tensor."""
    recording = recording_of(operands)
    dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Tensor)) if dtype is None else dtype
    steps = [x._step if isinstance(x, Tensor) else _literal(recording, x, dtype) for x in operands]
    return Tensor(recording, recording.add(kind, steps, make))


def elementwise(function: str, *operands: Operand, dtype: DType | None = None) -> Tensor:
    return apply(function, operands, lambda *nodes: build.call(function, *nodes), dtype)


def _literal(recording: Recording, number: object, dtype: DType) -> PatternStep:
    value = np.asarray(number)
    require(value.dtype.kind in "biufV", "{!r} is not a number or an array of numbers", number)

    def make() -> Node:
        with np.errstate(all="ignore"):
            cast = value.astype(dtype)
        require(is_float(dtype) or (cast == value).all(), "{} is not a value of {}", value, dtype)
        return build.constant(cast)

    return recording.add(LITERAL, (), make, value=value)


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, "a tensor of rank {} has no axis {}", rank, axis)
    return int(axis) % rank


def axes_of(axes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted(axis_of(axis, rank) for axis in (axes if isinstance(axes, Sequence) else [axes])))


def dim_of(size: Any) -> Dim:
    require(isinstance(size, int | np.integer | SymbolicDim), "{!r} is not a size", size)
    dim: Dim = size if isinstance(size, SymbolicDim) else int(size)
    return dim


def quotient(whole: Dim, part: Dim) -> Dim:
    if (result := exact_quotient(whole, part)) is None:
        raise TypeRuleError(f"{part} does not divide {whole}")
    return result


def resolved_shape(sizes: Sequence[Any], old: Shape) -> Shape:
    dims = [dim_of(size) for size in sizes]
    if dims.count(-1) == 1:
        dims[dims.index(-1)] = quotient(product(old), product(dim for dim in dims if dim != -1))
    return tuple(dims)


def indexed(x: Node, items: Sequence[Any]) -> Node:
    """Basic indexing: integers, slices, None and one ellipsis."""
    rest = x.rank - sum(item is not None and item is not Ellipsis for item in items)
    require(rest >= 0, "too many indices for {}", x.type)
    at = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    spans: list[tuple[Dim, Dim, int]] = []
    shape: list[Dim] = []
    for item in (*items[:at], *[slice(None)] * rest, *items[at + 1 :]):
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            spans.append(_span(item, x.shape[len(spans)]))
            shape.append(spans[-1][1])
        else:
            spans.append((_position(item, x.shape[len(spans)]), 1, 1))
    starts, sizes, steps = ([span[part] for span in spans] for part in range(3))
    return build.reshape(build.slice_(x, starts, sizes, [int(step) for step in steps]), shape)  # type: ignore[arg-type]


def _position(index: Any, length: Dim) -> Dim:
    index = dim_of(index)
    return index + length if isinstance(index, int) and index < 0 else index


def _span(cut: slice, length: Dim) -> tuple[Dim, Dim, int]:
    if isinstance(length, int) and is_static(dim_of(end) for end in (cut.start, cut.stop) if end is not None):
        picked = range(length)[cut]
        return picked.start if picked else 0, len(picked), picked.step
    step = 1 if cut.step is None else int(cut.step)
    require(step > 0, "a dynamic dim cannot be sliced backwards")
    start = 0 if cut.start is None else _position(cut.start, length)
    stop = length if cut.stop is None else _position(cut.stop, length)
    return start, (stop - start + step - 1) // step, step

"""Symbolic dims in ONNX: as constant operands that are right at every size, or else as tensors.

Each such tensor is read from one Shape, once, however many layers use it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import onnx_ir as ir

from eaves.targets.onnx.write.terms import GraphScope, Kept, Picked, Term
from tensor_ir.dims import Atom, Dim, Shape, SymbolicDim, bounds, maximum, minimum, product, substitute, symbols
from tensor_ir.dims import symbol as symbol_dim
from tensor_ir.types import BOOL, FLOAT64, INT64, TensorType, TupleType

_END = 2**63 - 1
_HUGE = 1 << 40
"""A size for every symbol at which no clamping happens, to see which constants a dim was made from."""


def unit_axes(longer: Shape, shorter: Shape) -> list[int]:
    """The axes of size 1 whose removal turns one shape into the other, or none if no such axes exist."""
    axes: list[int] = []
    for axis, dim in enumerate(longer):
        position = axis - len(axes)
        if position == len(shorter) or dim != shorter[position]:
            if dim != 1:
                return []
            axes.append(axis)
    return axes if len(longer) - len(axes) == len(shorter) else []


def flatten_axis(source: Shape, target: Shape) -> int | None:
    axes = range(len(source) + 1) if len(target) == 2 else ()
    return next((axis for axis in axes if target == (product(source[:axis]), product(source[axis:]))), None)


def literal_target(source: Shape, target: Shape) -> list[int] | None:
    """Reshape's second operand, where 0 copies a dim and -1 takes the rest."""
    literal = [
        dim if isinstance(dim, int) and dim else 0 if source[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(target)
    ]
    if -1 not in literal:
        return literal
    # The rest is undefined when the other dims multiply to 0.
    others = [dim for dim, entry in zip(target, literal, strict=True) if entry != -1]
    return literal if literal.count(-1) == 1 and bounds(product(others))[0] > 0 else None


def literal_span(start: Dim, size: Dim, step: int, length: Dim) -> tuple[int, int] | None:
    """Slice's start and end on an axis of this length. Negative ones count from its end, and all are clamped."""
    first, last = (_as_written(position, length) for position in (start, start + size * step))
    if step < 0:
        if isinstance(start, int) and isinstance(size, int):
            return first, last if last >= 0 else -_END
        return (-1, -_END) if (start, size, step) == (length - 1, length, -1) else None
    if _at_huge_sizes(start + size * step - length) >= 0:
        last = _END
    spans = [(begin, end) for begin in _readings(first, length) for end in _readings(last, length)]
    for begin, end in spans:
        if begin == start and size in (_count(end - begin, step), maximum(_count(end - begin, step), 0)):
            return first, last
    return None


def _count(distance: Dim, step: int) -> Dim:
    return (distance + step - 1) // step


def _at_huge_sizes(dim: Dim) -> int:
    size = substitute(dim, dict.fromkeys(symbols(dim), _HUGE))
    assert isinstance(size, int)
    return size


def _as_written(position: Dim, length: Dim) -> int:
    from_start, from_end = _at_huge_sizes(position), _at_huge_sizes(position - length)
    return from_end if not isinstance(position, int) and -from_start < from_end < 0 else min(from_start, _END)


def _readings(position: int, length: Dim) -> list[Dim]:
    """Where a written position falls: clamped, or as it is, since a slice in the IR never reaches outside."""
    if position == _END:
        return [length]
    return (
        [position, minimum(position, length)] if position >= 0 else [length + position, maximum(length + position, 0)]
    )


_ONE_SIZE = TensorType(INT64, (1,))


class Sizes:
    def __init__(self, scope: GraphScope, parent: Sizes | None = None) -> None:
        self._scope = scope
        self._parent = parent
        self._places: dict[Dim, tuple[Term, int]] = {}

    def note(self, term: Term) -> None:
        """Let this tensor's Shape supply the dims that have no source yet. The tensor must be computed anyway."""
        if isinstance(term, Kept) and isinstance(term.type, TupleType):
            for index, wanted in enumerate(term.proto.output):
                if wanted:
                    self.note(Picked(term.scope, term.type.items[index], term, index))
        elif isinstance(term.type, TensorType):
            for axis, dim in enumerate(term.shape):
                if not isinstance(dim, int) and self._place(dim) is None:
                    self._places[dim] = term, axis

    def vector(self, dims: Sequence[Dim]) -> Term:
        """The dims as a vector of int64."""
        if self._parent and any(map(symbols, dims)) and all(map(self._parent._knows, dims)):
            return self._parent.vector(dims)
        pieces: list[Term] = []
        with self._scope.origin(()):
            for source, run in itertools.groupby(dims, self._source):
                if isinstance(source, Term):
                    pieces.append(self._read(source, [place[1] for dim in run if (place := self._place(dim))]))
                elif source is int:
                    pieces.append(self._scope.integers(dim for dim in run if isinstance(dim, int)))
                else:
                    pieces.extend(self._polynomial(dim) for dim in run if isinstance(dim, SymbolicDim))
            if len(pieces) > 1:
                return self._scope.call("Concat", pieces, TensorType(INT64, (len(dims),)), axis=0)
        return pieces[0] if pieces else self._scope.integers([])

    def scalar(self, dim: Dim) -> Term:
        if isinstance(dim, int):
            return self._scope.scalar(dim, INT64)
        place = self._place(dim)
        sizes, position = (self._shape(place[0]), place[1]) if place else (self.vector([dim]), 0)
        return self._scope.call("Gather", [sizes, self._scope.scalar(position, INT64)], TensorType(INT64, ()))

    def _place(self, dim: Dim) -> tuple[Term, int] | None:
        return self._places.get(dim) or (self._parent._place(dim) if self._parent else None)

    def _knows(self, dim: Dim) -> bool:
        return all(self._place(symbol_dim(name)) for name in symbols(dim))

    def _source(self, dim: Dim) -> Term | type:
        place = self._place(dim)
        return place[0] if place else int if isinstance(dim, int) else SymbolicDim

    def _shape(self, x: Term) -> Term:
        return x.scope.call("Shape", [x], TensorType(INT64, (x.rank,)))

    def _read(self, x: Term, axes: list[int]) -> Term:
        type_ = TensorType(INT64, (len(axes),))
        if axes == list(range(x.rank)):
            return self._shape(x)
        if self._scope.opset.version >= 15 and axes == list(range(axes[0], axes[-1] + 1)):
            return self._scope.call("Shape", [x], type_, start=axes[0], end=axes[-1] + 1)
        return self._scope.call("Gather", [self._shape(x), self._scope.integers(axes)], type_)

    def _apply(self, op_type: str, *operands: Term) -> Term:
        return self._scope.call(op_type, operands, operands[-1].type)

    def _polynomial(self, dim: SymbolicDim) -> Term:
        products = []
        for atoms, coefficient in dim.terms:
            factors = [self._atom(atom) for atom in atoms]
            if coefficient != 1 or not atoms:
                factors.append(self._scope.integers([coefficient]))
            products.append(functools.reduce(functools.partial(self._apply, "Mul"), factors))
        return functools.reduce(functools.partial(self._apply, "Add"), products)

    def _atom(self, atom: Atom) -> Term:
        dim = SymbolicDim((((atom,), 1),))
        if self._place(dim):
            return self.vector([dim])
        if not atom.arguments:
            raise LookupError(f"no tensor in the graph has the dim {atom.name!r}")
        a, b = (self.vector([argument]) for argument in atom.arguments)
        if atom.name == "floordiv":
            (least_a, _), (least_b, _) = map(bounds, atom.arguments)
            if least_b == 0:
                b = self._extreme("Max", b, self._scope.integers([1]))
            return self._apply("Div", a, b) if least_a >= 0 and least_b >= 0 else self._floor_divide(a, b)
        if atom.name == "broadcast":
            is_one = self._scope.call("Equal", [a, self._scope.integers([1])], TensorType(BOOL, (1,)))
            return self._apply("Add", a, self._apply("Mul", self._cast(is_one, _ONE_SIZE), self._apply("Sub", b, a)))
        return self._extreme(atom.name.title(), a, b)

    def _extreme(self, op_type: str, a: Term, b: Term) -> Term:
        if self._scope.opset.runs(op_type, INT64):
            return self._apply(op_type, a, b)
        pair = self._scope.call("Concat", [a, b], TensorType(INT64, (2,)), axis=0)
        return self._scope.call(f"Reduce{op_type}", [pair], _ONE_SIZE)

    def _floor_divide(self, a: Term, b: Term) -> Term:
        """Integer Div rounds toward zero, which is wrong for a negative quotient."""
        real = TensorType(FLOAT64, (1,))
        return self._cast(self._apply("Floor", self._apply("Div", self._cast(a, real), self._cast(b, real))), _ONE_SIZE)

    def _cast(self, x: Term, type_: TensorType) -> Term:
        return self._scope.call("Cast", [x], type_, to=int(ir.DataType.from_numpy(type_.dtype)))

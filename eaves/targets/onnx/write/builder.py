"""Building terms: those that rearrange a tensor, in the form that the opset allows, and the one for each node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from eaves.targets.onnx.write.sizes import Sizes, flatten_axis, literal_target, unit_axes
from eaves.targets.onnx.write.support import Opset
from eaves.targets.onnx.write.terms import GraphScope, Stored, Term
from egraph.cost.model import Offer
from tensor_ir.build import broadcast_shapes
from tensor_ir.dims import Dim, Shape, bounds, is_static, minimum, product, static
from tensor_ir.fold import derive
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.movement import Broadcast, Reshape, Transpose, moves_only_units
from tensor_ir.types import DType, TensorType
from tensor_ir.weights import SMALL_ELEMENTS, Weight


class Builder(GraphScope):
    def __init__(self, opset: Opset, parent: Builder | None = None) -> None:
        super().__init__(opset, parent)
        self.sizes: Sizes = Sizes(self, parent.sizes if parent else None)

    def apply(self, op_type: str, *operands: Term, dtype: DType | None = None, **attributes: int | str) -> Term:
        """Call an op that broadcasts its operands."""
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        type_ = TensorType(operands[-1].dtype if dtype is None else dtype, shape)
        return self.call(op_type, operands, type_, **attributes)

    def cast(self, x: Term, dtype: DType) -> Term:
        return x if x.dtype == dtype else self.apply("Cast", x, dtype=dtype, to=int(ir.DataType.from_numpy(dtype)))

    def moved(self, x: Stored, op: Op) -> Stored:
        """A constant with the op already applied."""
        type_ = op.infer(x.type)
        assert isinstance(type_, TensorType)
        return self.weight(derive(op, [x.weight], type_))

    def transpose(self, x: Term, perm: Iterable[int]) -> Term:
        perm = tuple(perm)
        shape = tuple(x.shape[axis] for axis in perm)
        if perm == tuple(range(x.rank)):
            return x
        if isinstance(x, Stored):
            return self.moved(x, Transpose(perm))
        if moves_only_units(perm, x.shape) and literal_target(x.shape, shape) is not None:
            return self.reshape(x, shape)
        return self.call("Transpose", [x], x.tensor.with_shape(shape), perm=perm)

    def reshape(self, x: Term, shape: Iterable[Dim]) -> Term:
        shape = tuple(shape)
        if x.shape == shape:
            return x
        if isinstance(x, Stored) and is_static(shape):
            return self.moved(x, Reshape(shape))
        if plain := self._reshape_without_sizes(x, shape):
            return plain
        if 0 in shape and self.opset.version < 14:
            return self.expand(self.weight(Weight.of(np.empty([int(dim != 0) for dim in shape], x.dtype))), shape)
        wide = tuple(dim for dim in shape if dim != 1)
        if self.opset.version < 14 and wide == tuple(dim for dim in x.shape if dim != 1):
            # This may have been a Transpose, which an empty tensor passes and a computed target does not.
            squeezed = self.call_on_axes("Squeeze", x, unit_axes(x.shape, wide), wide, input_since=13)
            return self.call_on_axes("Unsqueeze", squeezed, unit_axes(shape, wide), shape, input_since=13)
        self.sizes.note(x)
        # Without `allowzero`, a size that turns out to be 0 would copy the operand's.
        attributes = {"allowzero": 1} if self.opset.version >= 14 else {}
        source = x if attributes else self._empty_like(x, shape)
        return self.call("Reshape", [source, self.sizes.vector(shape)], x.tensor.with_shape(shape), **attributes)

    def _empty_like(self, x: Term, shape: Shape) -> Term:
        """The same elements, in a shape that is 0 on each axis where the target is, so that copying it is right."""
        at_risk = [a for a, dim in enumerate(shape) if bounds(dim)[0] <= 0 and x.shape[a : a + 1] != (dim,)]
        if not at_risk or not self.opset.runs("Expand", x.dtype):
            return x
        ones = [1] * (len(shape) - 1)
        column = x.tensor.with_shape((product(x.shape), *ones))
        flat = self.call("Reshape", [x, self.integers([-1, *ones])], column)
        flags = tuple(minimum(dim, 1) for dim in shape[1:])
        if all(flag == 1 for flag in flags):
            return flat
        return self.call("Expand", [flat, self.sizes.vector((1, *flags))], column.with_shape((column.shape[0], *flags)))

    def _reshape_without_sizes(self, x: Term, shape: Shape) -> Term | None:
        type_ = x.tensor.with_shape(shape)
        if x.shape == shape:
            return x
        if axes := unit_axes(x.shape, shape):
            return self.call_on_axes("Squeeze", x, axes, shape, input_since=13)
        if axes := unit_axes(shape, x.shape):
            return self.call_on_axes("Unsqueeze", x, axes, shape, input_since=13)
        if (target := literal_target(x.shape, shape)) is not None:
            return self.call("Reshape", [x, self.integers(target)], type_)
        if (axis := flatten_axis(x.shape, shape)) is not None and self.opset.runs("Flatten", x.dtype):
            return self.call("Flatten", [x], type_, axis=axis)
        return None

    def expand(self, x: Term, shape: Sequence[Dim]) -> Term:
        """Write out a tensor that broadcasts to the shape."""
        shape = tuple(shape)
        aligned = (1,) * (len(shape) - x.rank) + x.shape
        type_ = x.tensor.with_shape(shape)
        if aligned == shape:
            return self.reshape(x, shape)
        if isinstance(x, Stored):
            if is_static(shape) and type_.size <= SMALL_ELEMENTS:
                return self.moved(self.moved(x, Reshape(aligned)), Broadcast(static(shape)))
            if x.tensor.size == 1 and x.weight.small is not None and self.opset.fills(x.dtype):
                value = self.moved(x, Reshape((1,))).weight
                return self.call("ConstantOfShape", [self.sizes.vector(shape)], type_, value=value)
        factors = [1 if have == want else want for have, want in zip(aligned, shape, strict=True)]
        if self.opset.version < 8:
            return self.call("Tile", [self.reshape(x, aligned), self.sizes.vector(factors)], type_)
        # The whole shape is often at hand already, where one with gaps would have to be put together.
        return self.call("Expand", [x, self.sizes.vector(factors if is_static(factors) else shape)], type_)

    def filled(self, value: float, type_: TensorType) -> Term:
        if is_static(type_.shape):
            return self.weight(Weight.of(np.full(static(type_.shape), value, type_.dtype)))
        return self.expand(self.scalar(value, type_.dtype), type_.shape)

    def pad(self, x: Term, low: Shape, high: Shape, fill: Term) -> Term:
        type_ = x.tensor.with_shape(tuple(a + dim + b for a, dim, b in zip(low, x.shape, high, strict=True)))
        if self.opset.version >= 11:
            self.sizes.note(x)
            return self.call("Pad", [x, self.sizes.vector(low + high), fill], type_)
        assert isinstance(fill, Stored)
        return self.call("Pad", [x], type_, pads=static(low + high), value=float(fill.weight.load()))


class Values:
    """The term that stands for each node of one graph."""

    def __init__(self, graph: Graph, builder: Builder, offers: Mapping[Node, Offer]) -> None:
        self.builder, self.offers = builder, offers
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for operand in node.inputs:
                self.readers[operand].append(node)
        self._terms: dict[Node, Term] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._terms

    def set(self, node: Node, term: Term) -> None:
        self._terms[node] = term

    def fused(self, node: Node) -> int | None:
        """The operand that the search chose to write in one node with this one."""
        return self.offers[node].fuses if node in self.offers else None

    def loose(self, node: Node) -> Term:
        """A term that broadcasts to the node's value, for an op that broadcasts by itself."""
        return self._terms[node]

    def exact(self, node: Node) -> Term:
        term = self._terms[node]
        if not isinstance(node.type, TensorType) or term.shape == node.shape:
            return term
        with self.builder.origin(node.sources):
            return self.builder.expand(term, node.shape)

    def operands(self, node: Node) -> list[Term]:
        return [self.exact(operand) for operand in node.inputs]

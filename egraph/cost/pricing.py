"""A cost model applied to nodes: binds symbols to sample sizes, and asks about each distinct op only once."""

from collections.abc import Mapping, Sequence

from egraph.cost.model import STORED, CostModel, Offer, Operand
from tensor_ir.binding import map_dims
from tensor_ir.dims import SymbolicDim, evaluate_dim
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Node
from tensor_ir.ops.base import Op
from tensor_ir.ops.call import NamedCall
from tensor_ir.types import TensorType, TupleType, Type

DEFAULT_SAMPLE_SIZE = 32


class Pricing:
    def __init__(self, costs: CostModel, sample_sizes: Mapping[str, int]) -> None:
        self._costs, self._sizes = costs, sample_sizes
        self._types: dict[Type, Type] = {}
        self._offers: dict[tuple[Op, tuple[Operand, ...]], Sequence[Offer]] = {}
        self._conversions: dict[Type, Sequence[Offer]] = {}

    def _size(self, dim: SymbolicDim) -> int:
        size: int = evaluate_dim(dim, lambda name: self._sizes.get(name, DEFAULT_SAMPLE_SIZE))
        # A convolution's result comes out negative where the sample is smaller than its window.
        return max(size, 0)

    def sample_type(self, type_: Type) -> Type:
        if type_ not in self._types:
            self._types[type_] = map_dims(type_, self._size)
        return self._types[type_]

    def sample_op(self, op: Op) -> Op:
        return map_dims(op, self._size)

    def operand(self, node: Node) -> Operand:
        sample = self.sample_type(node.type)
        return Operand(sample, compact_weight(node) is not None, sample != node.type)

    def offers(self, op: Op, result: Type, operands: tuple[Operand, ...]) -> Sequence[Offer]:
        offers = self._offers.get((op, operands))
        if isinstance(op, NamedCall):
            return [call_offer(op, self.sample_type(result), operands)]
        if offers is None:
            offers = self._costs.offers(self.sample_op(op), self.sample_type(result), operands)
            self._offers[op, operands] = offers
        return offers

    def is_conversion(self, offer: Offer, type_: Type) -> bool:
        return any(offer is each for each in self.conversions(type_))

    def conversions(self, type_: Type) -> Sequence[Offer]:
        offers = self._conversions.get(type_)
        if offers is None:
            offers = self._conversions[type_] = self._costs.conversions(self.sample_type(type_))
        return offers


def call_offer(op: NamedCall, result: Type, operands: Sequence[Operand]) -> Offer:
    types = [*(x.type for x in operands), *(x.type for x in op.body.weights())]
    types += result.items if isinstance(result, TupleType) else ()
    moved = sum(type_.nbytes for type_ in types if isinstance(type_, TensorType))
    return Offer(STORED, (STORED,) * len(operands), op.seconds, moved)

"""Ops with regions, ops that Eaves does not look into, and the ops that steer them.

A region reads only its own parameters. The last `captures` operands of an op are the values that its regions
take from outside: they arrive, in order, as the last parameters of every region.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tensor_ir.graph import Graph
from tensor_ir.ops.base import Op, Trait, require
from tensor_ir.types import BOOL, Array, TensorType, TupleType, Type
from tensor_ir.weights import Weight

_FLAG = TensorType(BOOL, ())


def _types(nodes: Sequence[Any]) -> tuple[Type, ...]:
    return tuple(node.type for node in nodes)


@dataclass(frozen=True)
class GetTupleElement(Op, kind="result"):
    """One of an op's several results."""

    traits = Trait.FORWARDS
    index: int

    def infer(self, results: TupleType) -> Type:
        return results.items[self.index]

    def evaluate(self, results: Sequence[Array]) -> Array:
        return results[self.index]


@dataclass(frozen=True)
class Store(Op, kind="store"):
    """The operand, written to memory: the compiler may not fuse its producer into its consumers."""

    traits = Trait.FORWARDS

    def infer(self, x: TensorType) -> Type:
        return x

    def evaluate(self, x: Array) -> Array:
        return x


@dataclass(frozen=True, kw_only=True)
class RegionOp(Op, kind=None):
    arity = None
    foldable = False
    bodies: tuple[Graph, ...] = ()
    captures: int = 0

    @property
    def repeats(self) -> bool:
        """Whether a region may run many times, so that work on captured values alone is better done outside."""
        return False

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.bodies

    def with_regions(self, regions: Sequence[Graph]) -> Self:
        return replace(self, bodies=tuple(regions))


@dataclass(frozen=True)
class If(RegionOp, kind="if"):
    """Operands: a boolean scalar, then the captures. Bodies: the true branch and the false one."""

    def infer(self, flag: Type, *captured: Type) -> Type:
        require(flag == _FLAG, "a condition must be a boolean scalar, not {}", flag)
        require(all(_types(body.inputs) == captured for body in self.bodies), "a branch does not fit its captures")
        yes, no = (TupleType(_types(body.outputs)) for body in self.bodies)
        require(yes == no, "the branches give {} and {}", yes, no)
        return yes


@dataclass(frozen=True)
class Cell:
    """What a loop is known to compute: the steps of a recurrent layer, with the usual activations, in float32.

    Its state is the step's number, the layer's states and each step's hidden state. Its first capture holds the
    inputs of all the steps' gates.
    """

    kind: str
    weight: Weight
    """As (gates * units, units)."""
    bias: Weight


@dataclass(frozen=True)
class While(RegionOp, kind="while"):
    """Operands: the first state, then the captures. Bodies: the test and the step, which both take all of these."""

    cell: Cell | None = field(default=None, metadata={"stored": False})

    @property
    def repeats(self) -> bool:
        return True

    def infer(self, *operands: Type) -> Type:
        test, step = self.bodies
        state, after = TupleType(operands[: len(operands) - self.captures]), TupleType(_types(step.outputs))
        require(_types(test.inputs) == _types(step.inputs) == operands, "a loop does not fit its operands")
        require(_types(test.outputs) == (_FLAG,), "a loop's test must give a boolean scalar")
        require(after == state, "a loop's state changes from {} to {}", state, after)
        return state


@dataclass(frozen=True)
class Opaque(RegionOp, kind="opaque"):
    """An op of the source format that passes through untouched. Only its reader and writer understand `payload`.

    Equal opaque ops on equal operands are merged, so a reader gives each one that may be random its own `serial`.
    `pointwise` promises one operand and a result of its shape, each element computed from its own alone.
    """

    traits = Trait.DECIDES
    label: str
    payload: bytes
    type: Type
    serial: int | None = None
    pointwise: bool = False
    loops: bool = False

    @property
    def name(self) -> str:
        return self.label

    @property
    def repeats(self) -> bool:
        return self.loops

    def transposed(self, perm: Sequence[int]) -> Op:
        return self  # Only one that is `pointwise` is asked.

    def infer(self, *operands: Any) -> Type:
        if self.pointwise and isinstance(self.type, TensorType):
            return self.type.with_shape(operands[0].shape)
        return self.type

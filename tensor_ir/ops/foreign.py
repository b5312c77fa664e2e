"""StableHLO ops that the IR lacks."""

from dataclasses import dataclass

from tensor_ir.ops.base import Op, Trait, require
from tensor_ir.types import TensorType, TupleType, Type


@dataclass(frozen=True)
class Foreign(Op, kind="foreign"):
    """An op that goes to XLA as it came. It is pure, so equal ones are merged and unused ones dropped.

    `module` is a StableHLO portable artifact, whose `main` takes `operands` and gives `type`. It may come from a
    stranger: `lowering.stablehlo.foreign.admit` checks it before anything is compiled.
    """

    arity = None
    traits = Trait.DECIDES
    foldable = False
    label: str
    module: bytes
    operands: tuple[TensorType, ...]
    type: TensorType | TupleType

    @property
    def name(self) -> str:
        return self.label

    @property
    def results(self) -> list[TensorType]:
        items = self.type.items if isinstance(self.type, TupleType) else (self.type,)
        return [item for item in items if isinstance(item, TensorType)]

    def infer(self, *operands: Type) -> Type:
        require(operands == self.operands, "{} cannot take {}", self.label, TupleType(operands))
        return self.type

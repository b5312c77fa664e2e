"""One op as a converter sees it, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lowering.stablehlo.modules import dtype_of
from tensor_ir.graph import Node
from tensor_ir.types import BFLOAT16, DType


class NeedsSizesError(Exception):
    """An op cannot be read while dims are symbolic, or its shapes depend on data."""


@dataclass(frozen=True)
class HloOp:
    op: Any
    name: str
    """Without the dialect."""
    operands: Sequence[Node]
    decomposes: bool
    """Whether the op cannot pass through, so that a slower form in the simplest ops is better than none."""

    @property
    def dtype(self) -> DType:
        """Of the first result."""
        return dtype_of(self.op.results[0].type)

    @property
    def plain(self) -> bool:
        """Whether the IR's arithmetic knows every type here. Complex, 8-bit float and packed types pass through."""
        return all(map(is_plain, (self.dtype, *(x.dtype for x in self.operands))))

    def attribute(self, name: str) -> Any:
        return self.op.attributes.get(name)

    def number(self, name: str) -> int:
        return int(self.op.attributes[name].value)

    def numbers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        attribute = self.attribute(name)
        return list(default if attribute is None else attribute)

    def padding(self, rank: int) -> list[list[int]]:
        attribute = self.attribute("padding")
        pairs: list[list[int]] = [[0, 0]] * rank if attribute is None else np.asarray(attribute).tolist()
        return pairs


def is_plain(dtype: DType) -> bool:
    return dtype == BFLOAT16 or (dtype.isbuiltin == 1 and dtype.kind in "biuf")


Converter: TypeAlias = Callable[[HloOp], Node | None]
"""Gives None where the IR's op would not mean quite the same. The op then passes through."""

CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register

"""One ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import onnx_ir as ir

from eaves.formats.onnx.signature import Signature
from tensor_ir.binding import symbols_in
from tensor_ir.dims import Dim, is_static, static
from tensor_ir.fold import constant_value
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.types import Array, TensorType, is_integer

if TYPE_CHECKING:
    from eaves.formats.onnx.scope import Scope

T = TypeVar("T")

MAX_PLANNED_ELEMENTS = 1 << 24
"""The most elements that a converter may hold in memory: an operand that it inspects, or a table that it builds."""


class CannotConvertError(Exception):
    """The node is valid, but the IR's primitives cannot say it. `operand` is the value that was needed too early."""

    def __init__(self, reason: str, operand: Node | None = None) -> None:
        super().__init__(reason)
        self.operand = operand


@dataclass(frozen=True)
class Call:
    """A converter raises `TypeRuleError` for a node that is invalid, and `CannotConvertError` for one beyond it."""

    node: ir.Node
    name: str
    opset: int
    signature: Signature | None
    inputs: Sequence[Node | None]
    attributes: Mapping[str, ir.Attr]
    """Those that the node sets, with a function's references resolved."""
    scope: Scope

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def label(self) -> str:
        return op_label(self.node)

    @property
    def operands(self) -> list[Node]:
        """The inputs that are present."""
        return [node for node in self.inputs if node is not None]

    def __getitem__(self, position: int) -> Node:
        node = self.optional(position)
        require(node is not None, "input {} is missing", position)
        assert node is not None
        return node

    def optional(self, position: int) -> Node | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and bool(self.node.outputs[output].name)

    def attr(self, name: str, default: Any = None) -> Any:
        """The attribute's value, or else the standard's default, or else `default`."""
        attribute = self.attributes.get(name) or (self.signature.defaults.get(name) if self.signature else None)
        return default if attribute is None else attribute.value

    def choice(self, name: str, options: Mapping[Any, T], default: Any = None) -> T:
        value = self.attr(name, default)
        require(value in options, "its attribute {!r} is {!r}, not one of {}", name, value, list(options))
        return options[value]

    def axis(self, rank: int, default: int | None = None) -> int:
        return normal_axis(self.attr("axis", default), rank)

    def array(self, position: int) -> Array:
        """An operand that must be a constant."""
        node = self[position]
        small = is_static(node.shape) and node.tensor.size <= MAX_PLANNED_ELEMENTS
        if not small or (value := constant_value(node)) is None:
            raise self._unknown(position)
        return value

    def number(self, position: int) -> Any:
        values = self.array(position)
        require(values.size == 1, "input {} must be one number, not {}", position, self[position].type)
        return values.item()

    def dims(self, position: int) -> list[Dim]:
        """An integer operand that may depend on the sizes of tensors, but not on their elements."""
        dims = self.scope.context.shape_values.of(self[position])
        if dims is None:
            values = self.array(position)
            require(is_integer(values.dtype), "input {} must hold integers, not {}", position, self[position].type)
            return list(values.reshape(-1).tolist())
        # A size that only a run reveals must stay downstream of the op that reveals it.
        at_hand = symbols_in(tuple(node.type for node in self.operands))
        if symbols_in(tuple(dims.flat)) - self.scope.context.input_symbols - at_hand:
            raise self._unknown(position)
        return list(dims.flat)

    def dim(self, position: int) -> Dim:
        dims = self.dims(position)
        require(len(dims) == 1, "input {} must be one number, not {}", position, self[position].type)
        return dims[0]

    def integers(self, position: int, attribute: str) -> list[int] | None:
        """A list that older opsets give as an attribute and newer ones as an optional operand."""
        if self.optional(position) is not None:
            return list(fixed(self.dims(position)))
        return None if (values := self.attr(attribute)) is None else list(values)

    def _unknown(self, position: int) -> CannotConvertError:
        name = self.signature.operand_name(position) if self.signature else position
        return CannotConvertError(f"its input {name!r} must be known before the model runs", self[position])


Converter: TypeAlias = Callable[[Call], Node | Sequence[Node | None]]

CONVERTERS: dict[str, Converter] = {}
"""By op type, for the standard domain. An op that is missing here is read through its function body."""


def converts(*labels: str, tensors_only: bool = True) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        def checked(call: Call) -> Node | Sequence[Node | None]:
            require_tensors(call.operands)
            return converter(call)

        CONVERTERS.update(dict.fromkeys(labels, checked if tensors_only else converter))
        return converter

    return register


def op_label(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def normal_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, "axis {} is outside a tensor of rank {}", axis, rank)
    return axis % rank


def normal_axes(axes: Sequence[int], rank: int) -> list[int]:
    normal = [normal_axis(axis, rank) for axis in axes]
    require(len(set(normal)) == len(normal), "axes {} repeat", list(axes))
    return normal


def fixed(dims: Sequence[Dim]) -> tuple[int, ...]:
    """Dims that a converter needs as numbers."""
    if not is_static(dims):
        names = ", ".join(sorted(symbols_in(tuple(dims))))
        raise CannotConvertError(f"it needs a number for the dim {names}; give one with input_shapes (--input-shape)")
    return static(dims)


def require_tensors(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if not isinstance(node.type, TensorType):
            raise CannotConvertError(f"it handles a {node.type}")


def require_plannable(elements: int) -> None:
    if elements > MAX_PLANNED_ELEMENTS:
        raise CannotConvertError(f"it needs a table of {elements} elements, and the limit is {MAX_PLANNED_ELEMENTS}")

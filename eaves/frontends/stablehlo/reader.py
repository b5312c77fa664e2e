"""From a StableHLO module to the tensor IR. Calls are inlined."""

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir

from eaves.frontends.stablehlo import contractions, elementwise, movement  # noqa: F401
from eaves.frontends.stablehlo.control import read_choice, read_while
from eaves.frontends.stablehlo.elementwise import uniform_value
from eaves.frontends.stablehlo.passing import cut_out, pass_through, read_constant
from eaves.frontends.stablehlo.signature import location_name
from eaves.frontends.stablehlo.sizes import follow_sizes, shape_from
from eaves.frontends.stablehlo.step import CONVERTERS, HloOp, NeedsSizesError
from lowering.stablehlo.custom_calls import call_target
from lowering.stablehlo.modules import blocks, callees, dims_of, main_function
from tensor_ir import build
from tensor_ir.binding import symbols_in
from tensor_ir.errors import InvalidOptionError, TypeRuleError, UnsupportedModelError
from tensor_ir.graph import Node, origin
from tensor_ir.ops.leaves import Random
from tensor_ir.types import FLOAT32, is_float

_PLACEMENTS = frozenset(
    {"Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "annotate_device_placement"}
    | {"sdy.sharding_constraint", "sdy.reshard"}
)
"""On one device these change nothing."""
_CHLO = frozenset(
    f"chlo.{name}"
    for name in ("erf", "top_k", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "ragged_dot", "scan")
)
_ONLY_A_BARRIER = ["stablehlo.optimization_barrier", "func.return"]


def read_module(module: Any, arguments: Sequence[Node], decomposes: bool) -> list[Node]:
    symbolic = bool(symbols_in(tuple(x.type for x in arguments)))
    return _Reader(module, decomposes, symbolic).block(main_function(module).entry_block, arguments, {})


class _Reader:
    def __init__(self, module: Any, decomposes: bool, symbolic: bool) -> None:
        self._symbols: Any = ir.SymbolTable(module.operation)
        self._decomposes, self._symbolic = decomposes, symbolic
        self._serials = itertools.count()
        # A function may be inlined many times, and JAX repeats a shared weight in each function that uses it.
        self._constants: dict[Any, Node] = {}
        self._modules: dict[Any, bytes] = {}

    def block(self, block: Any, arguments: Sequence[Node], outer: Mapping[Any, Node]) -> list[Node]:
        values: dict[Any, Any] = dict(zip(block.arguments, arguments, strict=True))
        scope = ChainMap(values, outer)  # type: ignore[arg-type]
        *ops, end = (view.operation for view in block)
        for op in ops:
            step = HloOp(op, _short_name(op), [scope[value] for value in op.operands], self._decomposes)
            name = f"{location_name(op.location) or step.name}#{next(self._serials)}"
            try:
                with origin(name):
                    values.update(zip(op.results, self._read(step, name, scope), strict=True))
            except (NeedsSizesError, TypeRuleError) as error:
                raise self._refusal(op, name, error) from None
        return [scope[value] for value in end.operands]

    def _read(self, step: HloOp, name: str, scope: Mapping[Any, Node]) -> Sequence[Any]:
        op, operands, target = step.op, step.operands, call_target(step.op)
        match step.name:
            case "tuple":
                return [tuple(operands)]
            case "get_tuple_element":
                return [operands[0][step.number("index")]]  # type: ignore[index]
            case "call" | "composite":
                return self._inline(op, operands)
        if not all(isinstance(x, Node) for x in operands):
            raise UnsupportedModelError(f"node {name!r} takes a tuple; pass its elements one by one")
        match step.name:
            case "constant":
                return [self._constant(op, name)]
            case "while":
                return read_while(step, scope, self.block)
            case "case" | "if":
                return read_choice(step, scope, self.block)
            case "manual_computation" | "named_computation":
                return self.block(blocks(op)[0], operands, scope)
            case "rng":
                return [_draw(step, next(self._serials))]
        if target == "shape_assertion":
            return _assert_sizes(step)
        if (target or op.name) in _PLACEMENTS:
            return operands
        convert = CONVERTERS.get(step.name)
        if (result := follow_sizes(step) or (convert and convert(step))) is not None:
            _check_shape(result, op.results[0].type)
            return [result]
        if not op.results:
            return []
        if op not in self._modules:
            self._modules[op] = cut_out(op, self._symbols)
        return pass_through(step, self._modules[op])

    def _inline(self, op: Any, operands: Sequence[Node]) -> list[Node]:
        body = self._symbols[callees(op)[0]].entry_block
        # A barrier in a call that may not be inlined is one of Eaves's own. The search places them anew.
        is_barrier = [view.operation.name for view in itertools.islice(body, 3)] == _ONLY_A_BARRIER
        if is_barrier and "inlineable" in str(op.attributes.get("mhlo.frontend_attributes")):
            inner = dict(zip(body.arguments, operands, strict=True))
            barrier, end = body
            inner.update(zip(barrier.results, [inner[value] for value in barrier.operands], strict=True))
            return [inner[value] for value in end.operands]
        return self.block(body, operands, {})

    def _constant(self, op: Any, name: str) -> Node:
        key = op if "complex" in str(op.result.type) else op.attributes["value"]
        if key not in self._constants:
            self._constants[key] = read_constant(op, self._symbols, name)
        return self._constants[key]

    def _refusal(self, op: Any, name: str, error: Exception) -> UnsupportedModelError:
        where = f"node {name!r} ({call_target(op) or op.name})"
        if self._symbolic:
            return UnsupportedModelError(
                f"{where} cannot be read with dims left dynamic. Fix them with --input-shape (input_shapes=...)"
            )
        cause = str(error) or "a shape depends on the data, and XLA needs every shape ahead of the run"
        return UnsupportedModelError(f"{where}: {cause}. Write it with static shapes")


def _short_name(op: Any) -> str:
    """Serializing wraps each CHLO op in a composite, which XLA takes for that op again."""
    name: str = op.name
    if name == "stablehlo.composite" and (inner := str(op.attributes["name"]).strip('"')) in _CHLO:
        name = inner
    return name.partition(".")[2]


def _check_shape(result: Node, type_: Any) -> None:
    dims = dims_of(type_)
    if len(dims) != result.rank or any(a is not None and a != b for a, b in zip(dims, result.shape, strict=True)):
        raise TypeRuleError(f"it gives {result.type}, but declares {type_}")


def _assert_sizes(step: HloOp) -> list[Node]:
    holds = uniform_value(step.operands[0])
    if holds is None:
        raise NeedsSizesError
    if not holds:
        rule = str(step.attribute("error_message")).strip('"').partition(" Using the following")[0]
        raise InvalidOptionError(f"the module does not accept these input shapes: {rule}")
    return []


def _draw(step: HloOp, serial: int) -> Node:
    """Between two bounds, or with a mean and a deviation."""
    a, b = (x if is_float(x.dtype) else build.convert(x, FLOAT32) for x in step.operands[:2])
    normal = "NORMAL" in str(step.attribute("rng_distribution"))
    draw = Node(Random("normal" if normal else "uniform", shape_from(step.operands[2]), a.dtype, serial))
    value = build.add(build.mul(draw, b if normal else build.sub(b, a)), a)
    return value if is_float(step.dtype) else build.convert(build.call("floor", value), step.dtype)

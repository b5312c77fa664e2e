"""`while`, `case` and `if`, whose regions become graphs that take what they capture as parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from eaves.frontends.stablehlo.elementwise import uniform_value
from eaves.frontends.stablehlo.passing import free_values
from eaves.frontends.stablehlo.step import HloOp
from lowering.stablehlo.modules import blocks
from tensor_ir import build
from tensor_ir.fold import compact_weight
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.control import If, While
from tensor_ir.ops.leaves import DimValues
from tensor_ir.types import BOOL

ReadBlock: TypeAlias = Callable[[Any, Sequence[Node], Mapping[Any, Node]], list[Node]]
"""Takes a block, its arguments, and the values outside it."""
_Branch: TypeAlias = Callable[[Sequence[Node]], list[Node]]


class _Captures:
    """What is known ahead of the run is used inside as it is, so that it still folds."""

    def __init__(self, values: Sequence[Node]) -> None:
        varying = (x for x in values if compact_weight(x) is None and not isinstance(x.op, DimValues))
        self.outside = list(dict.fromkeys(varying))

    def inside(self, values: Sequence[Node], parameters: Sequence[Node]) -> list[Node]:
        stand_ins = dict(zip(self.outside, parameters, strict=True))
        return [stand_ins.get(x, x) for x in values]


def _region(operands: Sequence[Node], read: _Branch) -> Graph:
    parameters = tuple(build.parameter(f"value{position}", x.type) for position, x in enumerate(operands))
    return Graph(parameters, tuple(read(parameters)))


def read_while(step: HloOp, scope: Mapping[Any, Node], read: ReadBlock) -> list[Node]:
    """State that the body hands on unchanged is captured instead, so that work on it can leave the loop."""
    test, body = blocks(step.op)
    handed_on = body.operations[len(body.operations) - 1].operands
    changing = [position for position, argument in enumerate(body.arguments) if handed_on[position] != argument]
    free = free_values(step.op)
    given = [*step.operands, *(scope[value] for value in free)]
    fixed = set(range(len(given))).difference(changing)
    captures = _Captures([given[position] for position in sorted(fixed)])
    operands = [*(given[position] for position in changing), *captures.outside]

    def run(block: Any, parameters: Sequence[Node]) -> list[Node]:
        values = captures.inside(given, parameters[len(changing) :])
        for position, parameter in zip(changing, parameters, strict=False):
            values[position] = parameter
        return read(block, values[: len(step.operands)], dict(zip(free, values[len(step.operands) :], strict=True)))

    def advance(parameters: Sequence[Node]) -> list[Node]:
        state = run(body, parameters)
        return [state[position] for position in changing]

    bodies = _region(operands, lambda parameters: run(test, parameters)), _region(operands, advance)
    loop = Node(While(bodies=bodies, captures=len(captures.outside)), operands)
    results = dict(zip(changing, build.results(loop), strict=True))
    return [results.get(position, x) for position, x in enumerate(step.operands)]


def read_choice(step: HloOp, scope: Mapping[Any, Node], read: ReadBlock) -> list[Node]:
    """An index that names no branch takes the last."""
    (index,), branches = step.operands, blocks(step.op)
    if index.dtype == BOOL:
        index = build.convert(build.call("not", index), "int32")
    if (known := uniform_value(index)) is not None:
        return read(branches[int(known) if 0 <= known < len(branches) else -1], [], scope)
    free = free_values(step.op)
    position = build.call("select", build.call("lt", index, 0), len(branches), index)

    def choose(among: range, values: Sequence[Node]) -> list[Node]:
        """By halves, so that many branches do not nest deep."""
        if len(among) == 1:
            return read(branches[among[0]], [], dict(zip(free, values[1:], strict=True)))
        middle, captures = len(among) // 2, _Captures(values)

        def half(part: range) -> Graph:
            return _region(captures.outside, lambda parameters: choose(part, captures.inside(values, parameters)))

        op = If(bodies=(half(among[:middle]), half(among[middle:])), captures=len(captures.outside))
        return build.results(Node(op, [build.call("lt", values[0], among[middle]), *captures.outside]))

    return choose(range(len(branches)), [position, *(scope[value] for value in free)])


def is_counted(loop: Node) -> bool:
    """Whether a loop counts up to a constant, as that of a `scan` does, and so surely ends."""
    test, step = loop.op.regions
    (flag,) = test.outputs
    if flag.op.name != "lt" or uniform_value(flag.inputs[1]) is None or flag.inputs[0] not in test.inputs:
        return False
    position = test.inputs.index(flag.inputs[0])
    if position >= len(step.outputs) or (after := step.outputs[position]).op.name != "add":
        return False
    return after.inputs[0] is step.inputs[position] and after.dtype.kind == "i" and uniform_value(after.inputs[1]) == 1

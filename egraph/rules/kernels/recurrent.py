"""The loop of a recurrent layer becomes one kernel."""

from collections.abc import Sequence

from egraph.core.sketch import Sketch
from egraph.rules.kernels.family import FAMILY
from tensor_ir import build
from tensor_ir.dims import static
from tensor_ir.graph import Node
from tensor_ir.ops.control import Cell, GetTupleElement, While
from tensor_ir.ops.kernels.packing import pack, rearranged, written_out
from tensor_ir.ops.kernels.recurrent import CELLS, RecurrentKernel, recurrent_loop


def _layer(s: Sketch, known: bool) -> Node:
    weight, bias = build.mul(s.w("12 3"), 0.1), s.w("12")
    matrices = build.transpose(s.reshape(weight, "4 3 3"), (2, 0, 1))
    cell = Cell("lstm", written_out(weight), written_out(bias)) if known else None
    loop = recurrent_loop("lstm", s.x("t b 12"), matrices, bias, s.x("b 3"), s.x("b 3"), known=cell)
    _, hidden, memory, history = build.results(loop)
    return build.add(history, build.mul(hidden, memory))


@FAMILY.rule(
    "(result:pick (while:op *operands))",
    exact=False,
    fires=lambda s: _layer(s, True),
    holds_back=lambda s: _layer(s, False),
)
def recurrent_kernel(root: Node, pick: GetTupleElement, op: While, operands: Sequence[Node]) -> Node | None:
    """the loop of an LSTM or a GRU = one kernel that takes all its steps"""
    if op.cell is None or not pick.index:
        return None
    (gates, states), units = CELLS[op.cell.kind], static(op.cell.weight.type.shape)[1]
    first, inputs = operands[1 : 1 + states], operands[2 + states]
    packed = pack(rearranged(op.cell.weight, (gates, units, units), (0, 2, 1), (gates, units, units)))
    whole = Node(RecurrentKernel(op.cell.kind), [inputs, packed, build.constant(op.cell.bias), *first])
    if pick.index > states:
        return build.slice_axis(whole, 0, 0, inputs.shape[0])
    return build.reshape(build.slice_axis(whole, 0, inputs.shape[0] + pick.index - 1, 1), root.shape)

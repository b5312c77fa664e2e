"""All the steps of an LSTM or a GRU, with the usual activations."""

from dataclasses import dataclass

from tensor_ir import build
from tensor_ir.build import add, call, mul
from tensor_ir.dims import is_static, static
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.base import require
from tensor_ir.ops.control import Cell, While
from tensor_ir.ops.indexing import Gather, Scatter
from tensor_ir.ops.kernels.epilogue import Kernel
from tensor_ir.ops.kernels.packing import is_packed, unpack
from tensor_ir.ops.leaves import DimValues
from tensor_ir.types import FLOAT32, INT64, TensorType

CELLS = {"lstm": (4, 2), "gru": (3, 1), "gru_linear_before_reset": (3, 1)}
"""The numbers of gates and of states. The gates are in ONNX's order, and the C++ knows the cells by theirs here."""


def _advanced(cell: str, inputs: Node, matrices: Node, bias: Node, hidden: Node, *memory: Node) -> list[Node]:
    units = hidden.shape[1]

    def given(gate: int) -> Node:
        return build.slice_axis(inputs, 1, gate * units, units)

    def recurrent(gate: int, state: Node = hidden) -> Node:
        matrix = build.reshape(build.slice_axis(matrices, 1, gate, 1), (units, units))
        return add(build.matmul(state, matrix), build.slice_axis(bias, 0, gate * units, units))

    def opened(gate: int) -> Node:
        return call("sigmoid", add(given(gate), recurrent(gate)))

    if cell == "lstm":
        kept = add(mul(opened(2), *memory), mul(opened(0), call("tanh", add(given(3), recurrent(3)))))
        return [mul(opened(1), call("tanh", kept)), kept]
    update, reset = opened(0), opened(1)
    recalled = recurrent(2, mul(reset, hidden)) if cell == "gru" else mul(reset, recurrent(2))
    return [add(mul(build.sub(1, update), call("tanh", add(given(2), recalled))), mul(update, hidden))]


def recurrent_loop(
    cell: str, inputs: Node, matrices: Node, bias: Node, *first: Node, known: Cell | None = None
) -> Node:
    """The loop as `Cell` describes it. The matrices are (units, gates, units)."""
    steps = inputs.shape[0]
    operands = [
        build.constant(0, INT64),
        *first,
        build.full((steps, *first[0].shape), 0, FLOAT32),
        inputs,
        matrices,
        bias,
    ]
    own = tuple(build.parameter(str(position), operand.type) for position, operand in enumerate(operands))
    step, *state, history, all_inputs, own_matrices, own_bias = own
    after = _advanced(cell, build.apply(Gather(0), all_inputs, step), own_matrices, own_bias, *state)
    history = build.apply(Scatter(), history, build.reshape(step, (1,)), after[0])
    test = call("lt", step, build.apply(DimValues((steps,), TensorType(INT64, ()))))
    bodies = Graph(own, (test,)), Graph(own, (add(step, 1), *after, history))
    return Node(While(bodies=bodies, captures=3, cell=known), operands)


@dataclass(frozen=True)
class RecurrentKernel(Kernel, kind="recurrent_kernel"):
    """From each step's (batch, gates * units) inputs to each step's hidden state, followed by the last states.

    The other operands are a packed matrix for each gate, their bias, and the first states.
    """

    cell: str

    def infer(self, inputs: TensorType, packed: TensorType, bias: TensorType, *first: TensorType) -> TensorType:
        gates, states = CELLS.get(self.cell, (0, 0))
        fits = gates and len(first) == states and inputs.rank == 3 and is_static(inputs.shape[2:])
        require(fits and inputs.dtype == FLOAT32, "{} cannot take {}", self, (inputs, *first))
        units, spare = divmod(static(inputs.shape[2:])[0], gates)
        fits = not spare and is_packed(packed, gates, units, units) and bias == inputs.with_shape(inputs.shape[2:])
        require(fits and set(first) == {inputs.with_shape((inputs.shape[1], units))}, "{} on {}", self, inputs)
        return inputs.with_shape((inputs.shape[0] + states, inputs.shape[1], units))

    def expand(self, inputs: Node, packed: Node, bias: Node, *first: Node) -> Node:
        matrices = unpack(packed, CELLS[self.cell][0], static(packed.shape)[1])
        _, *last, history = build.results(recurrent_loop(self.cell, inputs, matrices, bias, *first))
        return build.concat([history, *(build.reshape(state, (1, *state.shape)) for state in last)], 0)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * operands[0].size * static(result.shape)[-1]

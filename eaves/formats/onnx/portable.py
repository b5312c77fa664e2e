"""Reading for target onnx: only ops that a writer can put back are converted, and the others pass through."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from eaves.formats.onnx.call import Call, CannotConvertError
from eaves.formats.onnx.expand import expand, inline_local_function
from eaves.formats.onnx.opaque import opaque
from eaves.formats.onnx.ops.control import taken_branch
from eaves.formats.onnx.ops.shapes import shape_dims
from eaves.formats.onnx.region import is_fixed
from eaves.formats.onnx.scope import graph_attributes
from tensor_ir.binding import symbols_in
from tensor_ir.errors import TypeRuleError
from tensor_ir.graph import Node
from tensor_ir.types import TensorType

DECOMPOSED = frozenset(
    """Constant Identity Shape Size ConstantOfShape Reshape Flatten Squeeze Unsqueeze Transpose Expand Concat Slice
    Split Gather Cast Add Sub Mul Div Neg Abs Sqrt Reciprocal Exp Log Tanh Erf Pow Max Min Relu Sigmoid Gelu Clip Where
    Equal Less LessOrEqual Greater GreaterOrEqual Not And Or IsNaN MatMul Gemm Conv BatchNormalization
    LayerNormalization Softmax ReduceSum ReduceMean ReduceMax ReduceMin GlobalAveragePool""".split()  # noqa: SIM905
)
_NEVER_FOLDED = frozenset({"QuantizeLinear", "DequantizeLinear"})
"""Runtimes look for these pairs, and folding them would widen the weights."""


def convert_portably(call: Call) -> Sequence[Node | None]:
    if (inlined := inline_local_function(call)) is not None:
        return inlined
    if call.label == "If" and (branch := taken_branch(call)) is not None:
        return call.scope.inner().read(branch, [])
    if call.signature is None or graph_attributes(call.node):
        return opaque(call)
    if call.label == "Constant":
        return expand(call)
    try:
        results = expand(replace(call, scope=replace(call.scope, convert=expand)))
    except CannotConvertError:
        return opaque(call)
    except TypeRuleError as error:
        return opaque(call, suspected=None if call.scope.in_region else error)
    wanted = [result for position, result in enumerate(results) if result is not None and call.wants(position)]
    fixed = all(map(is_fixed, wanted))
    # A size that only a run reveals must stay downstream of the op that reveals it.
    detached = fixed and symbols_in(tuple(node.op for node in wanted)) - call.scope.context.input_symbols
    if not detached and (call.label in DECOMPOSED or (fixed and call.label not in _NEVER_FOLDED)):
        return results
    passed = opaque(call, [result.type if result else None for result in results])
    if call.label == "Shape" and isinstance(call[0].type, TensorType):
        call.scope.context.shape_values.record(passed[0], np.array(shape_dims(call), object))
    return passed

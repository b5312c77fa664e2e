"""Reading for target onnx: a node is converted if the writer can put it back as well. The others pass through."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from eaves.formats.onnx.call import Call, CannotConvertError
from eaves.formats.onnx.expand import expand, inline_local_function
from eaves.formats.onnx.functions import graph_attributes
from eaves.formats.onnx.opaque import opaque
from eaves.formats.onnx.ops.control import taken_branch
from eaves.formats.onnx.ops.shapes import shape_dims
from eaves.formats.onnx.region import is_fixed
from eaves.formats.onnx.writable import converts_well, has_spelling
from tensor_ir.binding import symbols_in
from tensor_ir.errors import TypeRuleError
from tensor_ir.graph import Node
from tensor_ir.ops.control import Opaque
from tensor_ir.ops.leaves import Constant
from tensor_ir.types import TensorType
from tensor_ir.walk import post_order

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


def convert_portably(call: Call) -> Sequence[Node | None]:
    if (inlined := inline_local_function(call)) is not None:
        return inlined
    if call.label == "If" and (branch := taken_branch(call)) is not None:
        return call.scope.inner().read(branch, [])
    if call.label == "Identity" and isinstance(call[0].type, TensorType):
        return [call[0]]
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
    named = [(value, each) for value, each in zip_longest(call.node.outputs, results) if value and value.name]
    used = [each for value, each in named if each and (value.uses() or value.is_graph_output())]
    if all(each for _, each in named) and _worth_converting(call, used):
        return results
    passed = opaque(call, [result.type if result else None for result in results], movable=not _is_quantized(call))
    if call.label == "Shape" and isinstance(call[0].type, TensorType):
        call.scope.context.shape_values.record(passed[0], np.array(shape_dims(call), object))
    return passed


def _worth_converting(call: Call, results: list[Node]) -> bool:
    if call.op_type in (_QUANTIZE, _DEQUANTIZE):
        return False  # Runtimes look for these pairs, and folding them would widen the weights.
    operands = set(call.operands)
    built = [node for node in post_order(results, lambda x: () if x in operands else x.inputs) if node not in operands]
    if not all(has_spelling(node, call.scope.context.model) for node in built):
        return False
    if all(map(is_fixed, results)):
        # A size that only a run reveals must stay downstream of the op that reveals it.
        detached = symbols_in(tuple(node.op for node in results)) - call.scope.context.input_symbols
        return not detached and not _rearranges_tied_weight(call)
    return not built or (not _is_quantized(call) and converts_well(call, built))


def _is_quantized(call: Call) -> bool:
    """Whether the node stands next to a quantization, so that nothing may come between them."""
    after = any(isinstance(x.op, Opaque) and x.op.label.endswith(_DEQUANTIZE) for x in call.operands)
    readers = (use.node for value in call.node.outputs for use in value.uses() if use.idx == 0)
    return after or any(reader.op_type == _QUANTIZE for reader in readers)


def _rearranges_tied_weight(call: Call) -> bool:
    """Folding it would make a second weight, which the search would take for one that the file already holds."""
    if call.label != "Transpose" or not isinstance(call[0].op, Constant) or call[0].op.weight.small is not None:
        return False
    weight = call.node.inputs[0]
    return weight is not None and any(reader.op_type != "Transpose" for reader in weight.consumers())

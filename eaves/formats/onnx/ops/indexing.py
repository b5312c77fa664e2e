"""Gathers and scatters."""

import numpy as np

from eaves.formats.onnx.call import Call, converts
from eaves.formats.onnx.ops.common import replace_axis
from tensor_ir import build
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.indexing import Gather, GatherElements, GatherNd
from tensor_ir.ops.leaves import Constant


def _as_slice(x: Node, axis: int, indices: Node) -> Node | None:
    """Constant indices that are evenly spaced."""
    if not isinstance(indices.op, Constant) or indices.op.weight.small is None or indices.tensor.size == 0:
        return None
    length, places = x.shape[axis], indices.op.weight.small.reshape(-1).astype(np.int64)
    if isinstance(length, int):
        inside = -length <= places.min() and places.max() < length
        require(inside, "an index is outside axis {} of {}", axis, x.type)
        places = places % length
    steps = np.diff(places)
    step, first = int(steps[0]) if steps.size else 1, int(places[0])
    if step == 0 or (steps != step).any() or (first < 0) != (places[-1] < 0):
        return None
    cut = build.slice_axis(x, axis, first + length if first < 0 else first, places.size, step)
    return replace_axis(cut, axis, indices.shape)


@converts("Gather")
def _gather(call: Call) -> Node:
    x, indices = call.operands
    axis = call.axis(x.rank)
    return _as_slice(x, axis, indices) or build.apply(Gather(axis), x, indices)


converts("GatherElements")(lambda call: build.apply(GatherElements(call.axis(call[0].rank)), *call.operands))
converts("GatherND")(lambda call: build.apply(GatherNd(call.attr("batch_dims", 0)), *call.operands))

"""If, Loop and Scan."""

import onnx_ir as ir

from eaves.formats.onnx.call import Call
from tensor_ir.fold import compact_weight


def taken_branch(call: Call) -> ir.Graph | None:
    """The branch of an If whose condition is a constant."""
    if compact_weight(call[0]) is None:
        return None
    branch: ir.Graph = call.attr("then_branch" if call.number(0) else "else_branch")
    return branch

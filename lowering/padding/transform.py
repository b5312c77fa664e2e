"""The transformation itself: each node becomes its padded form, or else that of its expansion."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module

from lowering.padding.forms import FORMS, rooms
from lowering.padding.values import Axis, CannotPadError, Padded, Padder, Run
from tensor_ir import build
from tensor_ir.binding import symbols_in
from tensor_ir.dims import Dim, symbol_name
from tensor_ir.graph import Graph, Node, origin
from tensor_ir.ops.call import NamedCall
from tensor_ir.ops.composite import Composite
from tensor_ir.ops.control import GetTupleElement, If, RegionOp, While
from tensor_ir.ops.leaves import Parameter
from tensor_ir.sizes.ranges import Box
from tensor_ir.types import INT64, TensorType, TupleType, Type

for _forms in ("indexing", "kernels", "mixing"):
    import_module(f"lowering.padding.{_forms}")

_Results = list[Padded]
"""One, unless the node's type is a tuple."""


def padded_graph(
    graph: Graph, box: Box, kernels: bool, spare: Mapping[str, int] = {}, carry: Mapping[str, str] = {}
) -> Graph:
    """A graph of fixed shapes that gives the same results for all sizes in the box at which this one can run.

    Each axis of its inputs and outputs holds the true elements first. One more input follows, with the size of each
    of the box's symbols. `spare` gives some symbols more room than the box does, and `carry` the input whose shape an
    output is to have. With `kernels`, the result may call the CPU kernels. Raises `CannotPadError`.
    """
    label = "sizes" + "_" * max(map(len, graph.input_types), default=0)
    p = Padder(box, build.parameter(label, TensorType(INT64, (len(box),))), kernels)

    def axis(dim: Dim) -> Axis:
        name = symbol_name(dim)
        return (Run(dim, spare[name]),) if name is not None and name in spare else p.axis(dim)

    inputs = [_parameter(node, tuple(map(axis, node.shape))) for node in graph.inputs]
    by_name, outputs = dict(zip(graph.input_types, inputs, strict=True)), []
    for name, x in zip(graph.output_names, _outputs(p, graph, inputs), strict=True):
        x = p.fitted(x, by_name[carry[name]].axes) if name in carry else p.plain(x, *range(len(x.axes)))
        outputs.append(x.node)
    return Graph((*(x.node for x in inputs), p.sizes), tuple(outputs), graph.output_names)


def _parameter(like: Node, axes: tuple[Axis, ...]) -> Padded:
    assert isinstance(like.op, Parameter)
    return Padded(build.parameter(like.op.label, like.tensor.with_shape(rooms(axes))), axes)


def _outputs(p: Padder, graph: Graph, inputs: Sequence[Padded]) -> list[Padded]:
    values = {node: [x] for node, x in zip(graph.inputs, inputs, strict=True)}
    for node in graph.nodes:
        if isinstance(node.op, GetTupleElement):
            values[node] = [values[node.inputs[0]][node.op.index]]
        elif node not in values:
            with origin(*node.sources):
                values[node] = _results(p, node, [values[operand][0] for operand in node.inputs])
    return [values[node][0] for node in graph.outputs]


def _shapes(type_: Type) -> list[tuple[Dim, ...]]:
    return [x.shape for x in (type_.items if isinstance(type_, TupleType) else [type_]) if isinstance(x, TensorType)]


def _whole(p: Padder, node: Node, type_: Type) -> _Results:
    """Of a node that has the room that its true type asks for."""
    shapes = zip(build.results(node), _shapes(type_), strict=True)
    return [Padded(result, tuple(map(p.axis, shape))) for result, shape in shapes]


def _results(p: Padder, node: Node, operands: list[Padded]) -> _Results:
    op, types = node.op, [x.tensor for x in node.inputs]
    inside = tuple(x.op for region in op.regions for x in region.all_nodes())
    if not symbols_in((op, node.type, *types, *inside)):
        fitted = (p.fitted(x, map(p.axis, type_.shape)) for x, type_ in zip(operands, types, strict=True))
        return _whole(p, Node(op, [x.node for x in fitted]), node.type)
    if isinstance(op, If | While):
        return _with_regions(p, op, node, operands)
    if isinstance(op, NamedCall) and op.implementation is None and len(op.bodies) == 1:
        return _outputs(p, op.body, operands)
    if isinstance(node.type, TensorType) and 0 in (shape := rooms(map(p.axis, node.shape))):
        return _whole(p, build.full(shape, 0, node.dtype), node.type)
    if type(op) in FORMS and (result := FORMS[type(op)](p, op, node.shape, *operands)):
        return [p.trimmed(result)]
    if isinstance(op, Composite):
        return _outputs(p, op.body(*types), operands)
    raise CannotPadError(op.name + "".join(f" (node {source!r})" for source in node.sources[:1]))


def _with_regions(p: Padder, op: RegionOp, node: Node, operands: list[Padded]) -> _Results:
    """The regions capture the sizes too."""

    def plain(padder: Padder, x: Padded, like: Node) -> Node:
        return padder.fitted(x, map(padder.axis, like.shape)).node

    def region(body: Graph) -> Graph:
        inner = Padder(p.box, build.parameter("sizes" + "_" * len(body.inputs), p.sizes.type), p.kernels)
        inputs = [_parameter(x, tuple(map(p.axis, x.shape))) for x in body.inputs]
        outputs = (plain(inner, *pair) for pair in zip(_outputs(inner, body, inputs), body.outputs, strict=True))
        return Graph((*(x.node for x in inputs), inner.sizes), tuple(outputs))

    op = replace(op, bodies=tuple(map(region, op.bodies)), captures=op.captures + 1)
    given = [plain(p, *pair) for pair in zip(operands, node.inputs, strict=True)]
    return _whole(p, Node(op, [*given, p.sizes]), node.type)

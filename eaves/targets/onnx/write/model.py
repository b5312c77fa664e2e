"""The written graph inside all that the source model says about itself, and saving that whole or not at all."""

import tempfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import onnx_ir as ir

from eaves.frontends.onnx.load import OnnxModel
from eaves.targets.onnx.write.assemble import Assembly
from eaves.targets.onnx.write.builder import Builder
from eaves.targets.onnx.write.composites import LocalFunctions
from eaves.targets.onnx.write.interface import Interface
from eaves.targets.onnx.write.support import MAX_INLINE_BYTES, Opset
from eaves.targets.onnx.write.translate import translate
from egraph.cost.model import Offer
from tensor_ir.graph import Graph, Node
from tensor_ir.types import Array

_INITIALIZERS_APART = 4
"""Before this IR version, every initializer must be listed as an input."""


def write_onnx(graph: Graph, source: OnnxModel, offers: Mapping[Node, Offer] | None = None) -> ir.Model:
    """A graph that target onnx read from `source`, as a model at the same opset. Its weights are read on saving."""
    original = source.model
    opset = Opset.of(original)
    if offers is None:
        planned = opset.plan(graph)
        graph, offers = planned.graph, planned.offers
    functions = LocalFunctions(graph, offers)
    written = Assembly(translate(functions.graph, Builder(opset), functions.offers), functions.graph, original).graph
    written.doc_string = original.graph.doc_string
    written.metadata_props.update(original.graph.metadata_props)
    written.opset_imports.update(original.opset_imports)
    if any(not node.domain for node in written.all_nodes()):
        written.opset_imports[""] = opset.version
    model = ir.Model(
        written,
        ir_version=max(original.ir_version, _INITIALIZERS_APART),
        producer_name=original.producer_name,
        producer_version=original.producer_version,
        domain=original.domain,
        model_version=original.model_version,
        doc_string=original.doc_string,
        metadata_props=dict(original.metadata_props),
    )
    return functions.added_to(model, opset)


def as_given(graph: Graph, source: OnnxModel, constants: Mapping[str, Array]) -> ir.Model:
    """The source's own nodes, behind the inputs and outputs that the options gave `graph`."""
    model = source.model.clone()
    main, interface = model.graph, Interface(graph, source.model.graph)
    model.ir_version = max(model.ir_version, _INITIALIZERS_APART)
    settled = {value.name: value for value in (*interface.outputs, *interface.inputs)}
    for value in (*main.inputs, *main.outputs):
        if (name := str(value.name)) in constants:
            value.const_value = ir.tensor(constants[name], name=name)
            main.initializers[name] = value
        elif name in settled:
            value.type, value.shape = settled[name].type, settled[name].shape
    main.inputs[:] = [value for value in main.inputs if value.name in graph.input_types]
    # The result must not point into the source's data files.
    for body in (main, *(function.graph for function in model.functions.values())):
        for value in (value for each in (body, *body.subgraphs()) for value in each.initializers.values()):
            value.const_value = value.const_value and _detached(value.const_value)
        for node in body.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, _detached(attribute.as_tensor()))
    return model


def _detached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy(), tensor.dtype), tensor.dtype, tensor.shape, name=tensor.name)


def save_onnx(model: ir.Model, path: str | PathLike[str], max_inline_bytes: int = MAX_INLINE_BYTES) -> list[Path]:
    """The files written: the model, then its external data if the weights do not fit inside it."""
    path = Path(path)
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    external = sum(tensor.nbytes for tensor in tensors if tensor is not None) > max_inline_bytes
    files = [path, path.with_name(f"{path.name}.data")] if external else [path]
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".eaves-") as drafts:
        data = files[1].name if external else None
        ir.save(model, Path(drafts, path.name), format="protobuf", external_data=data)
        for file in reversed(files):
            Path(drafts, file.name).replace(file)
    return files

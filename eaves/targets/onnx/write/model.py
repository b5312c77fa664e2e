"""The written graph, inside all that the source model says about itself."""

import onnx_ir as ir

from eaves.frontends.onnx.load import OnnxModel
from eaves.targets.onnx.write.assemble import Assembly
from eaves.targets.onnx.write.builder import Builder
from eaves.targets.onnx.write.composites import LocalFunctions
from eaves.targets.onnx.write.support import Opset
from eaves.targets.onnx.write.translate import translate
from tensor_ir.graph import Graph


def write_onnx(graph: Graph, source: OnnxModel) -> ir.Model:
    """A graph that was read portably from `source`, as a model at the same opset. Its weights are read on saving."""
    original = source.model
    opset = Opset.of(original)
    functions = LocalFunctions(graph)
    written = Assembly(translate(functions.graph, Builder(opset)), functions.graph, original).graph
    written.doc_string = original.graph.doc_string
    written.metadata_props.update(original.graph.metadata_props)
    written.opset_imports.update(original.opset_imports)
    if any(not node.domain for node in written.all_nodes()):
        written.opset_imports[""] = opset.version
    model = ir.Model(
        written,
        # Before version 4, every initializer would have to be listed as an input.
        ir_version=max(original.ir_version, 4),
        producer_name=original.producer_name,
        producer_version=original.producer_version,
        domain=original.domain,
        model_version=original.model_version,
        doc_string=original.doc_string,
        metadata_props=dict(original.metadata_props),
    )
    return functions.added_to(model, opset)

"""Reading small models, and comparing what they mean with ONNX Runtime."""

import numpy as np
import onnx

from eaves.frontends.onnx.load import load_onnx
from eaves.frontends.onnx.reader import read_onnx
from lowering.runtime.program import Program
from tensor_ir.evaluate import evaluate
from tests.eaves.models import assert_matches, reference


def read(model, **options):
    return read_onnx(load_onnx(model), **options)


def evaluated(graph, inputs):
    return dict(zip(graph.output_names, evaluate(graph, [inputs[name] for name in graph.input_types]), strict=True))


def check_on_xla(model, *feeds):
    graph = read(model)
    program = Program(graph)
    for inputs in feeds:
        expected = reference(model, inputs)
        assert_matches(evaluated(graph, inputs), expected)
        assert_matches(program(inputs), expected)
    return graph


def one_node(op, x, *rest, opset=22, outputs=1, dynamic=(), **attributes):
    """A model of one node whose input "x" has these axes dynamic. The other operands are constants, or None."""
    names = ["" if value is None else f"c{position}" for position, value in enumerate(rest)]
    shape = [f"d{axis}" if axis in dynamic else dim for axis, dim in enumerate(x.shape)]
    results = [f"y{position}" for position in range(outputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, ["x", *names], results, **attributes)],
        "model",
        [onnx.helper.make_tensor_value_info("x", onnx.helper.np_dtype_to_tensor_dtype(x.dtype), shape)],
        [onnx.ValueInfoProto(name=name) for name in results],
        [onnx.numpy_helper.from_array(np.asarray(c), name) for name, c in zip(names, rest, strict=True) if name],
    )
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", opset)])

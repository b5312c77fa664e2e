"""Small models for the API's tests, and ONNX Runtime's values for them."""

import numpy as np
import onnx
import onnxruntime


def parse(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "custom" : 1]>'
    model = onnx.parser.parse_model(f"{header}\nmodel {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def layer(batch="2"):
    """A linear layer whose weight is large enough to be an argument, behind two transposes that cancel."""
    return parse(
        f"""(float[{batch},64] x) => (float[{batch},32] y) {{
            t = Transpose(x)
            u = Transpose(t)
            p = MatMul(u, w)
            y = Tanh(p)
        }}""",
        w=normal(64, 32, seed=1) / 8,
    )


def too_large(shape="1,1,1"):
    """Its output is over the limit for a run, so it stays unchecked."""
    return parse(
        f"(float[{shape}] x) => (float[a,b,c] y) {{ y = Expand(x, huge) }}", huge=np.array([10**4, 1000, 1000])
    )


def reference(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def assert_matches(actual, expected):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            largest = float(np.abs(wanted).max(initial=0, where=np.isfinite(wanted)))
            share = {2: 1e-2, 4: 1e-4, 8: 1e-9}[wanted.itemsize]
            np.testing.assert_allclose(got, wanted, rtol=0, atol=share * largest, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)

"""Programs on Eaves's own kernels as users meet them: saved, traced, limited, quantized, and without the library."""

import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from onnxruntime import quantization

import eaves
from lowering.kernels import ffi, library
from lowering.to_jax.compile import xla_options
from tests.eaves.models import assert_matches, normal, parse, reference

pytestmark = pytest.mark.skipif(not ffi.kernels_are_loaded(), reason="the kernels are not built")

INPUTS = {"x": normal(1, 16, 40, 40)}


def network(batch="1"):
    """What tests/data/kernels-3.eaves was made from. That file stands for users' bundles: never build it again."""
    return parse(
        f"""(float[{batch},16,40,40] x) => (float[{batch},400,24] y) {{
            a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
            b = Relu(a)
            c = Conv<group = 32, pads = [1, 1, 1, 1], strides = [2, 2]>(b, depthwise)
            shape = Constant<value_ints = [-1, 32, 400]>()
            d = Reshape(c, shape)
            e = Transpose<perm = [0, 2, 1]>(d)
            f = LayerNormalization(e, bias)
            g = Transpose<perm = [0, 2, 1]>(f)
            h = MatMul(f, g)
            i = Softmax(h)
            j = MatMul(i, f)
            k = MatMul(j, wide)
            l = Tanh(k)
            y = MatMul(l, last)
        }}""",
        first=normal(32, 16, 3, 3, seed=1) / 12,
        bias=normal(32, seed=2) / 2,
        depthwise=normal(32, 1, 3, 3, seed=3),
        wide=(normal(32, 128, seed=4) / 6).astype(np.float16).astype(np.float32),
        last=normal(128, 24, seed=5),
    )


EXPECTED = reference(network(), INPUTS)


@pytest.fixture(scope="module")
def result():
    return eaves.optimize(network())


@pytest.fixture(scope="module")
def bundle(result, tmp_path_factory):
    return result.save(tmp_path_factory.mktemp("kernels") / "model.eaves")[0]


@pytest.fixture
def no_library(monkeypatch):
    def forget():
        library.find_library.cache_clear()
        ffi.kernels_are_loaded.cache_clear()

    monkeypatch.setenv("EAVES_KERNELS", "none")
    forget()
    yield
    forget()


def kernels_in(report):
    return {name for name in report.after.ops if name.endswith("_kernel")}


def compiled_text(program):
    return program.executables[0].compiled.as_text()


def test_the_result_runs_on_the_kernels(result):
    assert {"matmul_kernel", "attention_kernel", "norm_kernel"} <= kernels_in(result.report)
    assert (result.report.verification.status, result.report.fallback, result.report.warnings) == ("passed", None, [])
    assert "eaves_kernel" in compiled_text(result.compile())
    assert "Other" not in result.report_html()


@pytest.mark.parametrize("options", [{"skip_rules": ["kernels"]}, {"target": "onnx"}, {"target": "gpu:l4"}])
def test_only_a_cpu_program_with_the_family_has_any(options):
    report = eaves.optimize(network(), verify=False, effort="fast", **options).report
    assert not kernels_in(report)
    assert not any("kernels" in warning for warning in report.warnings)


def test_a_dynamic_batch_runs_on_them_at_every_size():
    program = eaves.optimize(network("n"), input_shapes={"x": ("n", 16, 40, 40)}, verify=False).compile()
    for size in (1, 3):
        inputs = {"x": normal(size, 16, 40, 40)}
        assert_matches(program(inputs), reference(network("n"), inputs))
    assert "eaves_kernel" in compiled_text(program)


@pytest.mark.parametrize("trust", [False, True])
def test_a_bundle_runs_on_them(bundle, trust):
    program = eaves.load(bundle, trust=trust)
    assert_matches(program(INPUTS), EXPECTED)
    assert "eaves_kernel" in compiled_text(program)


def test_a_bundle_of_format_3_still_opens():
    assert_matches(eaves.load(Path(__file__).parents[1] / "data" / "kernels-3.eaves")(INPUTS), EXPECTED)


@pytest.mark.parametrize("trust", [False, True])
def test_a_bundle_runs_without_the_library_and_says_so(bundle, no_library, trust):
    with pytest.warns(RuntimeWarning, match="kernels are not available: EAVES_KERNELS is 'none'"):
        program = eaves.load(bundle, trust=trust)
    assert_matches(program(INPUTS), EXPECTED)
    assert "eaves_kernel" not in compiled_text(program)


def test_without_the_library_the_report_says_what_that_costs(no_library):
    report = eaves.optimize(network()).report
    assert (report.verification.status, kernels_in(report)) == ("passed", set())
    (warning,) = report.warnings
    assert float(warning.split("predicted to run ")[1].split()[0]) > 1


def test_saved_stablehlo_holds_the_expansions(result, bundle, tmp_path):
    eaves.export_stablehlo(bundle, tmp_path / "exported.mlir")
    for path in (*result.save(tmp_path / "model.mlir"), tmp_path / "exported.mlir"):
        assert "custom_call" not in path.read_text()
        assert_matches(eaves.optimize(path, verify=False, effort="fast").compile()(INPUTS), EXPECTED)
    with zipfile.ZipFile(bundle) as archive:
        assert b"eaves_kernel" not in archive.read("stablehlo.mlirbc")


def test_jax_traces_and_differentiates_the_expansions(result):
    def run(program):
        return lambda x: program.on_device({"x": x})["y"]

    ours, plain = run(result.compile()), run(eaves.optimize(network(), skip_rules="kernels", verify=False).compile())
    assert_matches({"y": np.asarray(jax.jit(ours)(INPUTS["x"]))}, EXPECTED)
    found, wanted = (np.asarray(jax.grad(lambda x, f=f: f(x)[0, :9].sum())(INPUTS["x"])) for f in (ours, plain))
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-3 * np.abs(wanted).max())
    assert_matches({"y": np.asarray(jax.vmap(ours)(np.stack([INPUTS["x"]] * 2))[1])}, EXPECTED)


def test_threads_are_limited_when_optimizing_and_again_when_loading(result, tmp_path):
    limited = eaves.optimize(network(), threads=1, verify=False)
    (path,) = limited.save(tmp_path / "model.eaves")
    programs = [(1, limited.compile()), (1, eaves.load(path)), (3, eaves.load(path, threads=3, trust=True))]
    for threads, program in [(0, result.compile()), *programs]:
        assert f"threads = {threads} : i64" in compiled_text(program)
        assert_matches(program(INPUTS), EXPECTED)


@pytest.mark.parametrize("threads", [0, -1, 1.5, 10**9])
def test_a_bad_number_of_threads_is_refused(bundle, threads):
    for attempt in (lambda: eaves.load(bundle, threads=threads), lambda: eaves.optimize(network(), threads=threads)):
        with pytest.raises(eaves.InvalidOptionError, match="threads"):
            attempt()


def test_threads_are_for_the_cpu():
    with pytest.raises(eaves.InvalidOptionError, match="threads applies to target 'cpu'"):
        eaves.optimize(network(), "onnx", threads=2)


@pytest.mark.parametrize(("old", "new"), [('"columns":128', '"columns":4000'), ('"columns":24', '"columns":-1')])
def test_a_bundle_cannot_misstate_a_kernel(bundle, tmp_path, old, new):
    with zipfile.ZipFile(bundle) as good, zipfile.ZipFile(tmp_path / "bad.eaves", "w") as bad:
        assert old in good.read("graph.json").decode()
        for name in good.namelist():
            bad.writestr(
                name, good.read(name).replace(old.encode(), new.encode()) if name == "graph.json" else good.read(name)
            )
    with pytest.raises(eaves.InvalidModelError):
        eaves.load(tmp_path / "bad.eaves")


def test_a_program_with_several_heaps_is_saved_and_loaded(tmp_path):
    model = parse(
        """(float[6000,8] x) => (float[6000,8] y) {
            a = MatMul(x, up) \n b = Tanh(a) \n c = Softmax<axis = 0>(b) \n d = Mul(b, c) \n y = MatMul(d, down)
        }""",
        up=normal(8, 1024),
        down=normal(1024, 8),
    )
    inputs = {"x": normal(6000, 8)}
    (path,) = eaves.optimize(model, verify=False).save(tmp_path / "model.eaves")
    assert_matches(eaves.load(path, trust=True)(inputs), reference(model, inputs))


class _Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._left = [{"x": normal(1, 16, 40, 40, seed=seed)} for seed in range(3)]

    def get_next(self):
        return self._left.pop() if self._left else None


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_the_quantizer_s_models_multiply_in_bytes(form, per_channel, tmp_path):
    model = parse(
        """(float[1,16,40,40] x) => (float[1,32,40,48] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
            b = Conv<group = 32, pads = [1, 1, 1, 1]>(a, depthwise, bias)
            y = MatMul(b, last)
        }""",
        first=normal(32, 16, 3, 3, seed=1),
        bias=normal(32, seed=2),
        depthwise=normal(32, 1, 3, 3, seed=3),
        last=normal(40, 48, seed=4),
    )
    del model.opset_import[1:]
    path = tmp_path / "quantized.onnx"
    # Weights of seven bits, as on some processors ONNX Runtime, the reference, saturates on more.
    options = {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, weight_type=quantization.QuantType.QUInt8, **options)
    else:
        quantization.quantize_static(model, path, _Samples(), quantization.QuantFormat[form], **options)
    result = eaves.optimize(path)
    report = result.report
    assert (report.verification.status, report.fallback) == ("passed", None)
    assert report.verification.max_error < 2e-2
    requantizing = report.after.ops.get("requantizing_kernel", 0)
    assert requantizing + report.after.ops.get("byte_kernel", 0) == 2
    assert bool(requantizing) == (form != "dynamic")
    assert not {"conv", "dot", "byte_dot"} & report.after.ops.keys()


@pytest.mark.parametrize(
    ("op", "gates", "attributes", "count"),
    [
        ("LSTM", 4, "", 2),
        ("GRU", 3, "", 2),
        ("GRU", 3, ", linear_before_reset = 1", 2),
        ("LSTM", 4, ", clip = 0.5", 0),
        ("GRU", 3, ', activations = ["Sigmoid", "Tanh", "Sigmoid", "Relu"]', 0),
    ],
)
def test_the_usual_recurrent_layers_take_all_their_steps_in_a_kernel(op, gates, attributes, count):
    outputs = ["y", "h", "c"][: gates - 1]
    declared = ", ".join(f"float[{'?,' * (name == 'y')}?,?,?] {name}" for name in outputs)
    model = parse(
        f"""(float[t,3,10] x, float[2,3,20] first) => ({declared}) {{
            {", ".join(outputs)} = {op}<hidden_size=20, direction="bidirectional"{attributes}>(x, w, r, b, "", first)
        }}""",
        w=normal(2, gates * 20, 10) / 3,
        r=normal(2, gates * 20, 20, seed=1) / 4,
        b=normal(2, gates * 40, seed=2),
    )
    result = eaves.optimize(model, input_shapes={"x": ("t", 3, 10)}, verify=False)
    assert result.report.after.ops.get("recurrent_kernel", 0) == count
    for steps in (1, 9):
        inputs = {"x": normal(steps, 3, 10), "first": normal(2, 3, 20, seed=3)}
        assert_matches(result.compile()(inputs), reference(model, inputs))


@pytest.mark.parametrize(("rows", "spread"), [(800, False), (8000, True)])
def test_only_long_loops_beside_the_kernels_are_spread_over_the_threads(rows, spread):
    model = parse(
        f"(float[{rows},512] x) => (float[{rows},512] y) {{ m = MatMul(x, w)  y = Abs(m) }}", w=normal(512, 512)
    )
    program = eaves.optimize(model, verify=False, compare=False).compile()
    assert "eaves" in compiled_text(program)
    assert ("xla_disable_hlo_passes" not in xla_options(program.graph, program.settings)) == spread


@pytest.mark.parametrize("batch", ["8", "n"])
@pytest.mark.parametrize(
    ("kernel", "output", "body"),
    [
        ("log_softmax_kernel", "float[B,90,400]", "y = LogSoftmax(x)"),
        ("cumulative_kernel", "float[B,90,400]", "axis = Constant<value_int = 1>() y = CumSum<reverse = 1>(x, axis)"),
        ("top_k_kernel", "int64[B,5,400]", "k = Constant<value_ints = [5]>() best, y = TopK<axis = 1>(x, k)"),
        ("reduce_kernel", "float[1,90,1]", "axes = Constant<value_ints = [0, 2]>() y = ReduceMax(x, axes)"),
    ],
    ids=["log_softmax", "cumsum", "top_k", "gapped_axes"],
)
def test_kernels_along_an_axis_run_from_a_bundle(kernel, output, body, batch, tmp_path):
    model = parse(f"(float[{batch},90,400] x) => ({output.replace('B', batch)} y) {{ {body} }}")
    inputs = {"x": np.round(4 * normal(8, 90, 400))}
    result = eaves.optimize(model, sample_inputs=inputs, input_shapes={"x": (8 if batch == "8" else "n", 90, 400)})
    assert kernel in kernels_in(result.report) and result.report.fallback is None
    program = eaves.load(result.save(tmp_path / "model.eaves")[0])
    assert_matches(program(inputs), reference(model, inputs))

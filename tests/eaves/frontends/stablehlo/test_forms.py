import json
import subprocess
import sys
import zipfile
from base64 import b64encode
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import eaves
from eaves.frontends.detect import detect_format
from eaves.frontends.onnx_runtime import Session
from eaves.verify import verifier
from lowering.stablehlo.modules import bytecode, parse
from tests.eaves.models import normal

WEIGHT, X = normal(40, 40), normal(3, 40)
BUNDLE = Path(__file__).parents[3] / "data" / "foreign.eaves"


def layer(x, unused=None):
    return {"y": jax.nn.relu(x @ WEIGHT).T.T + 1}


def module(body, arguments="%x: tensor<4xf32>", result="tensor<4xf32>", more=""):
    return f"module {{ func.func @main({arguments}) -> {result} {{ {body}\n return %y : {result} }} {more} }}".encode()


def custom_call(target, attributes=""):
    return module(f"%y = stablehlo.custom_call @{target}(%x) {attributes} : (tensor<4xf32>) -> tensor<4xf32>")


def checked(model, **options):
    result = eaves.optimize(model, **options)
    assert (result.report.verification.status, result.report.fallback) == ("passed", None)
    return result


def run(result, *arrays):
    program = result.compile()
    return list(program(dict(zip(program.inputs, arrays, strict=True))).values())


@pytest.fixture(scope="module")
def exported():
    return export.export(jax.jit(layer))(X, np.int32(0))


def test_every_form_is_told_by_its_content_and_gives_the_same(exported, tmp_path):
    text = exported.mlir_module()
    forms = [text.encode(), bytecode(parse(text)), exported.mlir_module_serialized, bytes(exported.serialize())]
    forms += [("// Saved on Windows\n" + text).replace("\n", "\r\n").encode(code) for code in ("utf-8-sig", "utf-16")]
    for data in forms:
        (path := tmp_path / "model.onnx").write_bytes(data)
        description = eaves.describe(path)
        assert (description.format, description.outputs) == ("stablehlo", {"result['y']": "float32[3,40]"})
        assert (description.inputs["x"], description.ops["dot_general"]) == ("float32[3,40]", 1)
    assert "untouched module" in checked(path).report.verification.reference


def test_an_argument_that_jax_dropped_stays_an_input(exported):
    result = checked(bytes(exported.serialize()), sample_inputs={"x": X})
    assert result.report.inputs == {"x": "float32[3,40]", "arg1": "int32[]"}
    np.testing.assert_allclose(run(result, X, np.int32(5))[0], layer(X)["y"], 1e-5, 1e-5)


def test_an_export_is_read_without_the_classes_of_its_pytrees(monkeypatch):
    pair = export.register_namedtuple_serialization(NamedTuple("Pair", a=int, b=int), serialized_name="tests.Pair")
    data = bytes(export.export(jax.jit(lambda p: p.a - p.b))(pair(X, X)).serialize())
    monkeypatch.delitem(jax._src.export._export.deserialization_registry, "tests.Pair")
    assert list(checked(data).report.inputs) == ["p.a", "p.b"]


def test_an_export_for_several_platforms_takes_the_branch_for_the_cpu():
    function = jax.jit(lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos))
    result = checked(export.export(function, platforms=["tpu", "cpu"])(X))
    np.testing.assert_allclose(run(result, X)[0], np.sin(X), 1e-5)


@pytest.mark.parametrize("suffix", [".mlir", ".mlirbc"])
def test_the_output_of_eaves_reads_back_with_its_names(suffix, tmp_path):
    function = jax.jit(lambda it: {"it's": jnp.sort(jax.nn.softmax(it['a "b"'] @ WEIGHT))})
    first = checked(export.export(function)({'a "b"': X}))
    again = checked(*first.save(tmp_path / f"model{suffix}"))
    assert (again.report.inputs, again.report.outputs) == (first.report.inputs, first.report.outputs)
    assert "optimization_barrier" not in again.report.before.ops
    np.testing.assert_allclose(run(again, X)[0], run(first, X)[0], 1e-5, 1e-7)


@pytest.fixture(scope="module")
def polymorphic():
    def function(x):
        mask = jnp.tri(x.shape[1], dtype=bool)
        scores = jax.nn.softmax(jnp.where(mask, jnp.einsum("bqd,bkd->bqk", x, x), -jnp.inf))
        return jnp.sort((scores @ x).reshape(-1, 40)[1:] @ WEIGHT) / x.shape[0], x[:, -1].argmax(1)

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("batch, length, 40"), np.float32)
    return function, export.export(jax.jit(function))(spec)


@pytest.mark.parametrize("shape", [(2, 5, 40), ("batch", "length", 40), (2, "length", 40)])
def test_polymorphic_dims_are_fixed_or_kept(polymorphic, shape):
    function, exported = polymorphic
    result, x = checked(exported, input_shapes={"x": shape}), normal(2, 5, 40)
    assert result.report.inputs == {"x": f"float32[{','.join(map(str, shape))}]"}
    for ours, theirs in zip(run(result, x), jax.jit(function)(x), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4)


def test_constraints_on_dims_are_kept():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("2*b"), np.float32)
    exported = export.export(jax.jit(lambda x: x.reshape(-1, 2)))(spec)
    with pytest.raises(eaves.MissingShapesError):
        eaves.optimize(exported)
    with pytest.raises(eaves.InvalidOptionError, match=r"cannot take float32\[5\] for float32\[2\*b\]"):
        eaves.optimize(exported, input_shapes={"x": [5]})
    with pytest.raises(eaves.UnsupportedModelError, match="Fix them with --input-shape"):
        eaves.optimize(exported, input_shapes={"x": ["n"]})


def test_forms_that_jax_never_writes():
    text = """
    func.func @only(%x: tensor<1x5x2xf32>, %k: tensor<3x2x4xf32>, %i: tensor<i32>) -> (tensor<4x7x1xf32>, tensor<i32>) {
      %c = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f],
        window = {pad = [[1, 1]], lhs_dilate = [2], rhs_dilate = [2], reverse = [true]}
        {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
        : (tensor<1x5x2xf32>, tensor<3x2x4xf32>) -> tensor<1x7x4xf32>
      %b = stablehlo.broadcast_in_dim %c, dims = [2, 1, 0] : (tensor<1x7x4xf32>) -> tensor<4x7x1xf32>
      %t = stablehlo.tuple %b, %i : tuple<tensor<4x7x1xf32>, tensor<i32>>
      %y = stablehlo.get_tuple_element %t[0] : (tuple<tensor<4x7x1xf32>, tensor<i32>>) -> tensor<4x7x1xf32>
      %n = "stablehlo.case"(%i) ({ stablehlo.return %i : tensor<i32> }, {
        %m = stablehlo.multiply %i, %i : tensor<i32>
        stablehlo.return %m : tensor<i32> }) : (tensor<i32>) -> tensor<i32>
      return %y, %n : tensor<4x7x1xf32>, tensor<i32>
    }"""
    result = checked(text.encode(), sample_inputs={"arg2": -3})
    assert run(result, normal(1, 5, 2), normal(3, 2, 4), np.int32(-3))[1] == 9
    assert {"conv", "if"} <= set(result.report.before.ops)


def test_a_loop_is_optimized_inside():
    def function(xs):
        return lax.scan(lambda h, x: (jnp.tanh((h.T.T * 2) @ WEIGHT + x) * 1, None), xs[0], xs)[0]

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("4, b, 40"), np.float32)
    report = checked(export.export(jax.jit(function))(spec), input_shapes={"xs": (4, "b", 40)}).report
    assert "while" in report.after.ops
    assert report.after.ops.get("mul", 0) < report.before.ops["mul"]


def test_a_loop_that_never_ends_on_generated_inputs_leaves_the_result_unchecked(monkeypatch):
    monkeypatch.setattr(verifier, "LOOP_SECONDS", 0.2)
    function = jax.jit(lambda x: lax.while_loop(lambda x: x.max() < 50, jnp.sin, x))
    verification = eaves.optimize(export.export(function)(X)).report.verification
    assert (verification.status, "had not ended" in verification.reason) == ("unchecked", True)


def test_target_onnx_writes_what_it_can_and_names_what_it_cannot():
    def function(image, ids):
        x = lax.conv_general_dilated(image, normal(3, 3, 2, 40), (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        x = lax.reduce_window(jax.nn.softplus(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME").mean((1, 2))
        return jax.nn.softmax(jax.nn.gelu(x @ WEIGHT, False) + jnp.asarray(WEIGHT)[ids]), x.astype(np.int8)

    arguments = normal(2, 5, 5, 2), np.int32([-2, 99])
    model = checked(export.export(jax.jit(function))(*arguments), target="onnx").to_onnx()
    outputs = Session(model.SerializeToString())(dict(zip(("image", "ids"), arguments, strict=True)))
    np.testing.assert_allclose(outputs["result[0]"], jax.jit(function)(*arguments)[0], 1e-3, 1e-6)
    with pytest.raises(eaves.UnsupportedModelError, match=r"cannot be written as ONNX: sort of float32"):
        eaves.optimize(export.export(jax.jit(jnp.sort))(X), target="onnx")


def test_a_stored_bundle_that_calls_lapack_runs_in_a_fresh_process():
    """The fixture is jnp.linalg.solve(a, jnp.sort(b)). The second process takes it from the cache."""
    script = "import eaves, sys; print(*eaves.load(sys.argv[1])({'a': [[2, 0], [0, 4]], 'b': [8, 2]})['result'])"
    for _ in range(2):
        output = subprocess.run([sys.executable, "-c", script, BUNDLE], capture_output=True, text=True, check=True)
        assert output.stdout == "1.0 2.0\n"


@pytest.mark.parametrize("target", ["my_kernel", "tpu_custom_call", "mhlo.infeed", "xla_ffi_python_cpu_callback"])
def test_a_stranger_gets_only_stable_custom_calls(target, tmp_path):
    with pytest.raises(eaves.UnsupportedModelError, match="deems stable"):
        eaves.optimize(custom_call(target), trust=False)
    with zipfile.ZipFile(BUNDLE) as honest, zipfile.ZipFile(tmp_path / "changed.eaves", "w") as changed:
        graph = json.loads(honest.read("graph.json"))
        op = next(op["foreign"] for op, *_ in graph["graphs"][-1]["nodes"] if "foreign" in op)
        op["module"] = b64encode(bytecode(parse(custom_call(target).decode()))).decode()
        for name in honest.namelist():
            changed.writestr(name, json.dumps(graph) if name == "graph.json" else honest.read(name))
    with pytest.raises(eaves.UnsupportedModelError, match="deems stable"):
        eaves.load(changed.filename)


SEND = """%t = stablehlo.after_all : !stablehlo.token
    %u = "stablehlo.outfeed"(%x, %t) : (tensor<4xf32>, !stablehlo.token) -> !stablehlo.token
    %y = stablehlo.abs %x : tensor<4xf32>"""


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (module(SEND), "outfeed has an effect"),
        (custom_call("xla_ffi_python_cpu_callback"), "calls the host"),
        (custom_call("log_it", "{has_side_effect = true}"), "has an effect"),
        (custom_call("my_kernel"), "no handler is registered"),
        (custom_call("lapack_sgetrf_ffi"), "do not fit each other"),
        (custom_call("cusolver_getrf_ffi"), "only on platform cuda"),
        (module("%y = func.call @main(%x) : (tensor<4xf32>) -> tensor<4xf32>"), "calls itself"),
        (module("%y = mhlo.abs %x : tensor<4xf32>"), "not StableHLO"),
        (module("%y = stablehlo.constant dense_resource<__elided__> : tensor<4xf32>"), "left out"),
        (module("%y = stablehlo.abs %z : tensor<4xf32>"), "line 1, column .* undeclared"),
        (custom_call("f").replace(b"module", b"module attributes {mhlo.num_partitions = 4 : i32}"), "4 devices"),
        (custom_call("f").replace(b"@main", b'@"\\FF"'), "not valid StableHLO"),
        (module("%y = stablehlo.constant dense_resource<w> : tensor<4xf32>"), "write it as dense"),
        (module('%y = func.call @"\\FF"(%x) : (tensor<4xf32>) -> tensor<4xf32>'), "not valid StableHLO"),
        (b"module {}", "no function `main`"),
        (b"ML\xefR\x0d", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(data, message):
    with pytest.raises(eaves.EavesError, match=message):
        eaves.optimize(data)


def test_files_that_are_cut_short_or_are_no_model_are_refused(exported, tmp_path):
    whole = [exported.mlir_module().encode(), exported.mlir_module_serialized, bytes(exported.serialize())]
    for data in [*(data[: len(data) // 2] for data in whole), b"", b"version https://git-lfs.github.com/spec/v1"]:
        (path := tmp_path / "model.mlir").write_bytes(data)
        with pytest.raises(eaves.InvalidModelError, match=r"model\.mlir is (empty|a Git LFS|not valid StableHLO)"):
            eaves.optimize(path)


def test_onnx_text_is_not_taken_for_mlir():
    assert {detect_format("<ir_version: 8> g".encode(code)) for code in ("utf-8", "utf-16", "utf-32-le")} == {"onnx"}


def test_names_are_unescaped_and_need_not_be_utf_8():
    body = r'%y = stablehlo.abs %x : tensor<4xf32> loc("\FF")'
    result = eaves.optimize(module(body, r'%x: tensor<4xf32> loc("\FF\C3\A9\22\\")'), verify=False)
    assert list(result.report.inputs) == ['\N{REPLACEMENT CHARACTER}é"\\']

"""Arithmetic that a careless optimizer, or XLA's own, gets wrong. Each case states the right values."""

from dataclasses import dataclass

import jax
import numpy as np
import onnx
import pytest

import eaves
from tests.eaves.models import reference

NAN, INF = np.nan, np.inf
WHOLE = [41, 82, 164, 40]
TIMES = np.float32(1.7e9) + np.arange(8, dtype=np.float32) * 3000
FLOORS = [1, 2, 4, 0]
_IDENTITY = f"float[4,4] eye = {{{', '.join(map(str, np.eye(4).ravel()))}}}"


@dataclass(frozen=True)
class Case:
    """`body` computes y from x. `constants` are declared as in ONNX's text format."""

    body: str
    constants: str
    x: object
    y: object
    dtype: str = "float32"
    result: str | None = None

    def typed(self, values, dtype):
        return f"{dtype.replace('float32', 'float')}[{','.join(map(str, np.shape(values)))}]"

    @property
    def model(self):
        ends = f"({self.typed(self.x, self.dtype)} x) => ({self.typed(self.y, self.result or self.dtype)} y)"
        constants = f"<{self.constants}>" * bool(self.constants)
        return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g {ends} {constants} {{{self.body}}}')

    def check(self, run):
        (got,) = run({"x": np.array(self.x, self.dtype)}).values()
        tolerance = {"float32": 1e-5, "float16": 2e-3}.get(got.dtype.name, 0)
        np.testing.assert_allclose(np.array(got, np.float64), self.y, rtol=tolerance)


def _loop(step):
    body = f"b (int64 i, bool go, float[4] v) => (bool on, float[4] w) {{ on = Identity(go) {step} }}"
    return f'Loop(two, "", x) <body = {body}>'


CASES = {
    "epsilon after a subtraction": Case(
        "a = Sub(one, x) b = Add(a, eps) y = Log(b)", "float one = {1}, float eps = {1e-8}", [1, 0], [-18.420681, 0]
    ),
    "epsilon behind a reshape": Case(
        "a = Add(x, one) r = Reshape(a, flat) b = Add(r, eps) y = Log(b)",
        "float one = {1}, float eps = {1e-8}, int64[1] flat = {2}",
        [[-1], [0]],
        [-18.420681, 0],
    ),
    "two offsets": Case("a = Sub(x, big) y = Sub(a, c)", "float big = {1.7e9}, float c = {50}", [1.7e9], [-50]),
    "log of a power": Case("p = Pow(x, e) y = Log(p)", "float e = {1.5}", [-2, 1], [NAN, 0]),
    "log of an exponential": Case("e = Exp(x) y = Log(e)", "", [-200, 200], [-INF, INF]),
    "quotient of exponentials": Case("e = Exp(x) n = Abs(x) f = Exp(n) y = Div(e, f)", "", [200, 0], [NAN, 1]),
    "quotient of a quotient": Case("a = Div(x, x) n = Abs(x) q = Div(x, n) y = Div(q, n)", "", [1e30], [1e-30]),
    "huge divisor": Case("y = Div(x, c)", "float c = {3e38}", [3e38, 1.5e38], [1, 0.5]),
    "two small scales": Case(
        "n = Abs(x) a = Mul(x, c) b = Mul(n, c) y = Mul(a, b)", "float c = {0.001}", [1e20], [1e34]
    ),
    "small scales before a matmul": Case(
        "n = Abs(x) t = Transpose(n) a = Mul(x, c) b = Mul(t, c) y = MatMul(a, b)",
        "float c = {0.001}",
        [[1e20] * 64],
        [[6.4e35]],
    ),
    "sine of a timestamp": Case(
        "a = Mul(x, turn) b = Div(a, day) y = Sin(b)",
        "float turn = {6.2831855}, float day = {86400}",
        TIMES,
        np.sin(TIMES * np.float32(6.2831855) / np.float32(86400)),
    ),
    "floor of a mean": Case("m = ReduceMean(x) y = Floor(m)", "", [1] * 41, [1]),
    "floor of a pool": Case("m = AveragePool<kernel_shape = [41]>(x) y = Floor(m)", "", [[[1] * 42]], [[[1, 1]]]),
    "floor of a sum of quotients": Case("q = Div(x, c) s = ReduceSum(q) y = Floor(s)", "float c = {41}", [41, 82], [3]),
    "floor of a root": Case("q = Div(x, c) s = Sqrt(q) y = Floor(s)", "float c = {41}", [41, 164], [1, 2]),
    "floor by a computed divisor": Case("m = ReduceMin(x) q = Div(x, m) y = Floor(q)", "", WHOLE[:3], FLOORS[:3]),
    "floor after a matmul": Case(
        "m = MatMul(x, eye) q = Div(m, c) y = Floor(q)", f"float c = {{41}}, {_IDENTITY}", [WHOLE], [FLOORS]
    ),
    "floor with a matmul between": Case(
        "q = Div(x, c) m = MatMul(q, eye) y = Floor(m)", f"float c = {{41}}, {_IDENTITY}", [WHOLE], [FLOORS]
    ),
    "floor inside a branch": Case(
        """q = Div(x, c) m = ReduceMax<keepdims = 0>(x) big = Greater(m, c)
        y = If(big) <then_branch = a () => (float[4] p) { p = Floor(q) },
                     else_branch = b () => (float[4] r) { r = Neg(q) }>""",
        "float c = {41}",
        WHOLE,
        FLOORS,
    ),
    "floor after a branch": Case(
        """m = ReduceMax<keepdims = 0>(x) big = Greater(m, c)
        q = If(big) <then_branch = a () => (float[4] p) { p = Div(x, c) },
                     else_branch = b () => (float[4] r) { r = Neg(x) }>
        y = Floor(q)""",
        "float c = {41}",
        WHOLE,
        FLOORS,
    ),
    "floor in the next iteration": Case(
        f"y = {_loop('f = Floor(v) w = Div(f, c)')}",
        "float c = {41}, int64 two = {2}",
        WHOLE,
        np.divide(FLOORS, 41),
    ),
    "mean of timestamps": Case("y = ReduceMean(x)", "", [1700000000, 1700000120], [1700000060], "int32"),
    "mean of negative integers": Case("y = ReduceMean(x)", "", [-7, -1, 0], [-2], "int32"),
    "mean of long integers": Case("y = ReduceMean(x)", "", [2**62] * 4, [2**62], "int64"),
    "mean of large halves": Case("y = Mean(x, x, x)", "", [6e4], [6e4], "float16"),
}


@pytest.mark.parametrize("numerics", ["default", "exact"])
@pytest.mark.parametrize("name", CASES)
def test_on_xla(name, numerics):
    CASES[name].check(eaves.optimize(CASES[name].model, numerics=numerics, verify=False).compile())


@pytest.mark.parametrize("name", CASES)
def test_as_onnx(name, tmp_path):
    eaves.optimize(CASES[name].model, "onnx", verify=False).save(tmp_path / "out.onnx")
    CASES[name].check(lambda inputs: reference(onnx.load(tmp_path / "out.onnx"), inputs))


def test_a_chain_of_halves_is_rounded_once():
    case = Case("e = Exp(x) s = ReduceSum(e) y = Log(s)", "", [0, -10, -10], [9.08e-5], "float16")
    case.check(eaves.optimize(case.model).compile())


def test_under_the_callers_jit():
    case = CASES["epsilon after a subtraction"]
    case.check(jax.jit(eaves.optimize(case.model).compile().on_device))


def test_a_saved_module_is_read_back_as_its_arithmetic(tmp_path):
    case = CASES["two offsets"]
    eaves.optimize(case.model).save(tmp_path / "out.mlirbc")
    result = eaves.optimize(tmp_path / "out.mlirbc", verify=False)
    assert set(result.report.after.ops) <= {"add", "sub"}
    case.check(result.compile())


def test_exact_numerics_round_a_product_before_it_is_added_to(tmp_path):
    sides = [0.1, 0.7, 1.3, 2.9, 0.3, 5.1, 7.7, 5]
    case = Case("n = Abs(x) a = Mul(x, x) b = Mul(n, x) y = Sub(a, b)", "", sides, [0] * 8)
    result = eaves.optimize(case.model, numerics="exact")
    case.check(result.compile())
    result.save(tmp_path / "out.eaves")
    case.check(eaves.load(tmp_path / "out.eaves"))


def test_exact_numerics_keep_the_sign_of_zero():
    case = Case("a = Add(x, zero) y = Reciprocal(a)", "float zero = {0}", [-0.0], [INF])
    case.check(eaves.optimize(case.model, numerics="exact").compile())


@pytest.mark.parametrize("skipped", [[], ["kernels"]])
def test_a_large_maximum_keeps_its_nan(skipped):
    case = Case("y = ReduceMax(x)", "", [0, NAN, *[1] * 5000], [NAN])
    case.check(eaves.optimize(case.model, skip_rules=skipped, verify=False).compile())

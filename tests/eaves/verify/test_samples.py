import numpy as np
import pytest

from eaves.frontends.onnx.declared import feedable_inputs
from eaves.frontends.onnx.expand import expand
from eaves.frontends.onnx.load import load_onnx
from eaves.frontends.onnx.reader import read_onnx
from eaves.frontends.onnx_runtime import Session
from eaves.targets.onnx.read import convert_or_pass
from eaves.verify.precision import default_tolerance
from eaves.verify.samples import Sampler
from tests.eaves.models import normal, parse

BOTH_READINGS = pytest.mark.parametrize("convert", [expand, convert_or_pass])


def samples(model, convert=convert_or_pass, given=None):
    source = load_onnx(model)
    sampler = Sampler(read_onnx(source, convert=convert), feedable_inputs(source.model), given or {})
    return [sample.inputs for sample in sampler.samples(Session(source.runnable()))]


@BOTH_READINGS
def test_indices_cover_their_table_and_stay_inside(convert):
    model = parse(
        """(int32[400] a, int64[400] b) => (float[400,4] y) <int64 two = {2}> {
            wide = Cast<to = 7>(a)
            shifted = Add(wide, two)
            p = Gather(words, shifted)
            q = Gather(kinds, b)
            y = Add(p, q)
        }""",
        words=normal(12, 4),
        kinds=normal(2, 4),
    )
    (inputs,) = samples(model, convert)
    assert (set(inputs["a"]), set(inputs["b"])) == (set(range(10)), {0, 1})


@pytest.mark.parametrize(
    ("type_", "body"),
    [
        ("int64", "y = Cast<to = 1>(m)"),
        ("int64", "b = Cast<to = 9>(m) \n y = Where(b, one, huge)"),
        ("bool", "y = Where(m, one, huge)"),
        ("float", "hidden = Sub(one, m) \n y = Mul(hidden, huge)"),
    ],
)
def test_masks_are_found_by_their_use_and_have_padding(type_, body):
    (inputs,) = samples(
        parse(f"({type_}[3,8] m) => (float[3,8] y) <float one = {{1}}, float huge = {{-1e9}}> {{{body}}}")
    )
    mask = inputs["m"].astype(int)
    assert (mask[:, 0] == 1).all() and (mask[:, -1] == 0).all() and (np.diff(mask) <= 0).all()


def test_a_divisor_is_never_zero():
    (inputs,) = samples(parse("(int64[99] a, int64[99] b) => (int64[99] y) { y = Div(a, b) }"))
    assert inputs["b"].all()


def test_each_symbol_gets_two_sizes_of_its_own():
    first, second = (each["x"].shape for each in samples(parse("(float[a,b,c] x) => (float[a,b,c] y) { y = Neg(x) }")))
    assert len(set(first)) == len(set(second)) == 3
    assert all(a != b for a, b in zip(first, second, strict=True))


@BOTH_READINGS
def test_sizes_that_follow_from_others(convert):
    model = parse("""(float[b,past] cache, float[b,new] x, float[c,total] bias) => (float[b,total] y) {
        all = Concat<axis = 1>(cache, x)
        y = Add(all, bias)
    }""")
    found = samples(model, convert)
    assert [each["bias"].shape[1] - each["x"].shape[1] - each["cache"].shape[1] for each in found] == [0, 0]


@BOTH_READINGS
def test_images_that_must_be_large_and_divisible(convert):
    model = parse(
        """(float[n,c,h,w] x) => (float[n,3,h,w] y) {
            small = Conv<strides = [64, 64]>(x, k)
            again = ConvTranspose<strides = [64, 64]>(small, k)
            y = Add(x, again)
        }""",
        k=normal(1, 3, 64, 64),
    )
    shapes = [each["x"].shape for each in samples(model, convert)]
    assert len(set(shapes)) == 2
    assert all(c == 3 and h % 64 == w % 64 == 0 for _, c, h, w in shapes)


def test_both_values_of_a_flag_are_tried():
    model = parse("(bool flag, float[2] x) => (float[2] y) { n = Neg(x) \n y = Where(flag, x, n) }")
    assert [bool(each["flag"]) for each in samples(model)] == [True, False]


def test_values_that_give_only_nan_are_replaced():
    (inputs,) = samples(parse("(float[40] x) => (float[1] y) { l = Log(x) \n y = ReduceSum(l) }"))
    assert (inputs["x"] > 0).all()


def test_missing_samples_are_generated_to_fit():
    given = {"a": normal(11)}
    (inputs,) = samples(parse("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"), given=given)
    assert inputs["a"] is given["a"] and inputs["b"].shape == (11,)


@BOTH_READINGS
@pytest.mark.parametrize(
    ("text", "tolerance"),
    [
        ("(double[2] x) => (double[2] y) { y = Exp(x) }", 1e-9),
        ("(float[2] x) => (float[2] y) { y = Exp(x) }", 1e-4),
        ("(float[2] x) => (float[2] y) { h = Cast<to = 10>(x) \n e = Exp(h) \n y = Cast<to = 1>(e) }", 1e-2),
        ("(float[2000] x) => (float[2000] y) { w = Cast<to = 1>(halves) \n y = Add(x, w) }", 1e-4),
        ("(float[2000] x) => (float[2000] y) { w = DequantizeLinear(bytes, s) \n y = Add(x, w) }", 1e-4),
        ("(float[2] x) => (float[2] y, uint8[2] image) { y = Exp(x) \n image = Cast<to = 2>(y) }", 1e-4),
        ("(float[2] x) => (float[2] y) { q = QuantizeLinear(x, s) \n y = DequantizeLinear(q, s) }", 1e-1),
        ("(float[2] x) => (float[2] y) { q, a, z = DynamicQuantizeLinear(x) \n y = DequantizeLinear(q, a, z) }", 1e-1),
    ],
)
def test_the_tolerance_goes_by_what_is_computed(text, tolerance, convert):
    weights = {"halves": normal(2000).astype(np.float16), "bytes": np.ones(2000, np.int8), "s": np.array(0.1, "f")}
    assert default_tolerance(read_onnx(load_onnx(parse(text, **weights)), convert=convert)) == tolerance

import numpy as np
import pytest

from lowering.runtime.program import Program
from tests.eaves.frontends.onnx.reading import read
from tests.eaves.models import parse


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomUniformLike<low = 2.0, high = 5.0>(x)", 3.5, 0.866),
        ("RandomNormal<shape = [1, 200000], mean = -1.0, scale = 2.0>()", -1, 2),
        ("Bernoulli(x)", 0.25, 0.433),
        ("Dropout(x, ratio, training)", 0.25, 0.433),
        ("Multinomial<sample_size = 200000>(logits)", 0.75, 0.433),
    ],
)
def test_draws_have_their_distribution_and_differ_between_runs(node, mean, deviation):
    """The limits are over ten standard errors wide."""
    constants = {
        "ratio": np.array(0.75, np.float32),
        "training": np.array(True),
        "logits": np.log(np.float32([[1, 3]])),
    }
    model = parse(f"(float[1,200000] x) => (float[?,?] y) {{ d = {node}  y = Cast<to = 1>(d) }}", **constants)
    program = Program(read(model))
    first, second = (program({"x": np.full((1, 200000), 0.25, np.float32)})["y"] for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=deviation / 40)
    assert (first != second).any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_precision_draw_stays_below_its_bound(dtype):
    model = parse(f"({dtype}[200000] x) => ({dtype}[200000] y) {{ y = RandomUniformLike(x) }}", opset=22)
    draws = Program(read(model))({"x": np.zeros(200000, dtype)})["y"]
    assert 0.99 < float(draws.max()) < 1

import numpy as np

from tensor_ir import build
from tensor_ir.dims import symbol
from tensor_ir.fold import compact_weight, constant_value, folded
from tensor_ir.graph import Node
from tensor_ir.ops.leaves import Random
from tensor_ir.types import FLOAT32, TensorType
from tensor_ir.weights import Weight

VALUES = np.arange(64 * 32, dtype=np.float32).reshape(64, 32)


def counted(reads):
    return Weight.lazy(TensorType(FLOAT32, VALUES.shape), lambda: reads.append(1) or VALUES)


def test_a_large_weight_is_read_only_when_asked_and_then_once():
    reads = []
    weight = build.constant(counted(reads))
    result = build.transpose(build.add(build.mul(weight, weight), weight), (1, 0))
    assert (result.inputs, reads) == ((), [])
    np.testing.assert_array_equal(constant_value(result), (VALUES * VALUES + VALUES).T)
    assert reads == [1]


def test_moves_that_cancel_give_the_same_weight_back():
    weight = build.constant(VALUES)
    assert build.transpose(build.transpose(weight, (1, 0)), (1, 0)).op == weight.op
    assert build.reshape(build.reshape(weight, [VALUES.size]), VALUES.shape).op == weight.op


def test_small_weights_are_equal_by_content_shape_and_dtype():
    zeros = Weight.of(np.zeros(2, np.float32))
    assert zeros == Weight.of(np.zeros(2, np.float32))
    others = np.zeros(2, np.int32), np.zeros((1, 2), np.float32), np.float32([0, -0.0])
    assert zeros not in map(Weight.of, others)


def test_arithmetic_on_a_broadcast_keeps_it_compact():
    result = build.add(build.full((symbol("n"), 10**9), 2, FLOAT32), 3)
    assert result.shape == (symbol("n"), 10**9)
    assert compact_weight(result).load().tolist() == [[5]]


def test_folding_grows_a_weight_only_within_a_budget():
    outer = build.mul(build.constant(VALUES[:, :1]), build.constant(VALUES[:1]))
    assert compact_weight(outer) is None
    np.testing.assert_array_equal(constant_value(folded(outer, VALUES.nbytes)), VALUES[:, :1] * VALUES[:1])


def test_draws_are_never_folded():
    assert folded(Node(Random("uniform", (2,), FLOAT32, 0))) is None


def test_a_long_chain_of_derived_weights_needs_no_recursion():
    result = build.constant(VALUES)
    for _ in range(3001):
        result = build.call("neg", result)
    np.testing.assert_array_equal(constant_value(result), -VALUES)

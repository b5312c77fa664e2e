"""What each op's record says of it, against its reference evaluation."""

import itertools
import json

import numpy as np
import pytest

from tensor_ir.evaluate import evaluate
from tensor_ir.ops.base import Op, Trait
from tensor_ir.ops.elementwise import FUNCTIONS, Bitcast, Elementwise
from tensor_ir.serialize import decode_graph, encode_graph
from tensor_ir.types import is_float
from tests.eaves.models import normal
from tests.op_examples import EXAMPLES, graph_of


def function_example(name):
    operands = [3 * normal(2, 3, 4, seed=seed) for seed in range(FUNCTIONS[name].arity)]
    if name == "select":
        operands[0] = operands[0] > 0
    if name in ("not", "and", "or", "xor", "shift_left", "shift_right"):
        operands = [np.abs(x).astype(np.int32) for x in operands]
    return Elementwise(name), *operands


def each_example(wanted=lambda op: True):
    examples = [each for each in (*EXAMPLES, *map(function_example, FUNCTIONS)) if wanted(each[0])]
    named = [pytest.param(op, arrays, id=op.name) for op, *arrays in examples]
    return pytest.mark.parametrize(("op", "arrays"), named)


def result(op, *arrays):
    return evaluate(graph_of(op, *arrays), arrays)[0]


@each_example()
def test_an_op_can_be_stored(op, arrays):
    data, _ = encode_graph(graph_of(op, *arrays))
    assert decode_graph(json.loads(json.dumps(data)), None).outputs[0].op == op


@each_example(lambda op: op.has(Trait.MOVES) or op.has(Trait.FORWARDS))
def test_a_move_makes_no_new_element(op, arrays):
    assert np.isin(result(op, *arrays), np.concatenate([x.ravel() for x in arrays])).all()


@each_example(lambda op: op.has(Trait.NEVER_GROWS) and getattr(op, "to", None) is None)
def test_an_op_that_never_grows_stays_within_its_operands(op, arrays):
    for scale in (1e-3, 1, 1e3):
        scaled = [np.asarray(x * scale) if is_float(x.dtype) else x for x in arrays]
        largest = max(np.abs(x).max(initial=0) for x in scaled if is_float(x.dtype))
        assert np.abs(result(op, *scaled)).max(initial=0) <= largest


@each_example(lambda op: op.arity != 0 and not isinstance(op, Bitcast))
def test_an_op_that_makes_integers_of_floats_says_that_it_decides(op, arrays):
    assert op.has(Trait.DECIDES) or is_float(result(op, *arrays).dtype) or not is_float(arrays[0].dtype)


@each_example(lambda op: type(op).transposed is not Op.transposed)
def test_the_transposed_op_gives_the_transposed_result(op, arrays):
    wanted = result(op, *arrays)
    for perm in itertools.permutations(range(wanted.ndim)):
        found = result(op.transposed(perm), *(x.transpose(perm) if x.ndim else x for x in arrays))
        np.testing.assert_allclose(found, wanted.transpose(perm), 1e-5, 1e-6)

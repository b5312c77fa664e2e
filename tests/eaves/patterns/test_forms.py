"""Equal forms must mean equal elements, and the usual variants must have equal forms."""

from collections import defaultdict

import numpy as np
import pytest

from eaves.patterns.forms import Forms
from tensor_ir import build
from tensor_ir.dims import symbol
from tensor_ir.evaluate import run
from tensor_ir.graph import Graph
from tensor_ir.ops.composite import Softmax
from tensor_ir.ops.dot import Dot
from tensor_ir.types import FLOAT64, TensorType

SHAPES = [(12,), (2, 6), (6, 2), (3, 4), (4, 3), (2, 2, 3), (2, 3, 2), (1, 12), (2, 2), (4,), (6,), (2, 3), (3, 2)]


def given(forms, name, *shape):
    node = build.parameter(name, TensorType(FLOAT64, shape))
    forms.name(node, name)
    return node


def random_step(nodes, generator):
    x, y = (nodes[generator.integers(len(nodes))] for _ in range(2))
    axis = int(generator.integers(x.rank))
    match generator.integers(10):
        case 0 | 1:
            fitting = [shape for shape in SHAPES if np.prod(shape) == x.tensor.size] or [x.shape]
            return build.reshape(x, fitting[generator.integers(len(fitting))])
        case 2 | 3:
            return build.transpose(x, map(int, generator.permutation(x.rank)))
        case 4:
            picked = range(x.shape[axis])[int(generator.integers(x.shape[axis])) :: int(generator.choice([-1, 1, 2]))]
            return build.slice_axis(x, axis, picked.start, len(picked), picked.step)
        case 5:
            return build.broadcast(x, [2 if dim == 1 else dim for dim in x.shape])
        case 6:
            return build.sub(x, y) if x.shape == y.shape else build.call("sin", x)
        case 7:
            return build.reduce("sum", x, [axis]) if generator.integers(2) else build.apply(Softmax((axis,)), x)
        case 8 if x.shape == y.shape and x.tensor.size <= 12:
            return build.concat([x, y], axis)
    return build.matmul(x, y) if x.rank == y.rank == 2 and x.shape[1] == y.shape[0] else x


@pytest.mark.parametrize("seed", range(8))
def test_equal_forms_have_equal_elements(seed):
    generator, forms = np.random.default_rng(seed), Forms(exact=True)
    nodes = [given(forms, "x", 2, 2, 3)]
    for _ in range(600):
        nodes.append(random_step(nodes[:40], generator))
    values = run(Graph((nodes[0],), tuple(nodes)), [generator.standard_normal((2, 2, 3))])
    groups = defaultdict(dict)
    for node, value in zip(nodes, values, strict=True):
        groups[forms.of(node)][node] = value.ravel()
    assert sum(len(group) > 1 for group in groups.values()) > 20
    for first, *others in (group.values() for group in groups.values()):
        for other in others:
            np.testing.assert_allclose(other, first, atol=1e-12)


@pytest.mark.parametrize("batch", [1, 2, symbol("b")])
def test_variants_have_one_form(batch):
    forms, length = Forms(exact=True), symbol("past") + 1
    x, w = given(forms, "x", batch, length, 24), given(forms, "w", 24, 24)
    through_gemm = build.apply(
        Dot.of("ik", "jk", "ij"), build.reshape(x, (batch * length, 24)), build.transpose(w, (1, 0))
    )
    assert forms.of(through_gemm) == forms.of(build.matmul(x, w))
    cut_first = build.transpose(build.reshape(build.slice_axis(x, 2, 8, 8), (batch, length, 2, 4)), (0, 2, 1, 3))
    cut_last = build.slice_axis(build.transpose(build.reshape(x, (batch, length, 3, 2, 4)), (2, 0, 3, 1, 4)), 0, 1, 1)
    assert forms.of(build.mul(cut_first, 2)) == forms.of(build.mul(cut_last, 2))
    assert forms.of(cut_first) != forms.of(build.slice_axis(x, 2, 8, 8))

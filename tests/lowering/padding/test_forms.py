"""Each op in a bucket whose padding holds NaNs, against its reference evaluation at the exact shape."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from lowering.padding.transform import padded_graph
from lowering.padding.values import CannotPadError
from lowering.runtime.program import Program
from tensor_ir import build
from tensor_ir.binding import bind, bind_graph
from tensor_ir.build import add, apply, call, concat, constant, convert, reshape, slice_axis, transpose
from tensor_ir.dims import maximum, minimum, symbol
from tensor_ir.evaluate import evaluate
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.attention import Attention
from tensor_ir.ops.byte_dot import ByteDot
from tensor_ir.ops.call import NamedCall
from tensor_ir.ops.composite import LayerNorm, LogSoftmax, RmsNorm, Softmax
from tensor_ir.ops.control import If, While
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.fourier import Fourier
from tensor_ir.ops.indexing import DynamicSlice, Gather, GatherElements, GatherNd, Scatter
from tensor_ir.ops.kernels.attention import AttentionKernel, RotaryKernel
from tensor_ir.ops.kernels.epilogue import Epilogue
from tensor_ir.ops.kernels.integer import ByteKernel, QuantizeKernel, RequantizingKernel
from tensor_ir.ops.kernels.matmul import (
    BottleneckKernel,
    ConvKernel,
    DepthwiseKernel,
    GatherKernel,
    MatmulKernel,
    WinogradKernel,
)
from tensor_ir.ops.kernels.recurrent import RecurrentKernel
from tensor_ir.ops.kernels.rows import GroupNormKernel, NormKernel, PlainKernel
from tensor_ir.ops.leaves import DimValues, Iota
from tensor_ir.ops.movement import Concat, Transpose
from tensor_ir.ops.reduction import ArgReduce, ArgSort, Cumulative, Reduce, TopK
from tensor_ir.ops.window import Conv, Pool, Sweep
from tensor_ir.sizes.conditions import Conditions
from tensor_ir.sizes.ranges import Span
from tensor_ir.sizes.serving import Bucket, Serving
from tensor_ir.types import FLOAT16, FLOAT32, INT32, INT64, TensorType
from tests.eaves.models import normal
from tests.fuzz.check import difference, poisoned

N, M = symbol("n"), symbol("m")
WHOLE, JOINED = Sweep(), Epilogue(bias=True, join="add_before", activation="gelu")


def weight(*shape):
    return constant(normal(*shape, seed=len(shape)))


def size(dim):
    return apply(DimValues((dim,), TensorType(INT64, ())))


def indices(x):
    """Some are negative, and some outside any table."""
    return convert(build.mul(x, 3), INT64)


def column(x):
    return slice_axis(x, 2, 0, 1)


def convolved(x, sweep, **more):
    return apply(Conv((sweep,), 1, (0, 2, 1), (0, 1, 2), **more), x, weight(3, 4, sweep.size))


def same_padding(length):
    total = maximum(((length + 1) // 2 - 1) * 2 + 4 - length, 0)
    return Sweep(4, 2, total // 2, total - total // 2)


def regions(x, outputs):
    own = build.parameter("0", TensorType(INT64, ())), build.parameter("1", x.type)
    return tuple(Graph(own, tuple(results)) for results in outputs(*own))


def loop(x):
    def outputs(step, y):
        return [call("lt", step, size(y.shape[1]))], [add(step, 1), build.sub(y, build.reduce("mean", y, [0]))]

    return build.results(Node(While(bodies=regions(x, outputs)), [constant(0, INT64), x]))[1]


def branch(x):
    bodies = regions(x, lambda _, y: [[apply(Softmax((1,)), y)], [slice_axis(y, 1, y.shape[1] - 1, y.shape[1], -1)]])
    flag = call("gt", size(x.shape[0]), 2)
    return build.results(Node(If(bodies=bodies, captures=2), [flag, constant(0, INT64), x]))[0]


def named(x, **more):
    y = build.parameter("y", x.type)
    body = Graph((y,), (build.reduce("sum", y, [1]),))
    return build.results(Node(NamedCall(label="total", domain="mine", bodies=(body,), **more), [x]))[0]


def byte_operands(x, quads):
    packed = np.random.default_rng(0).integers(-9, 9, (1, 1, quads, 16, 4), np.int8)
    by_column = np.stack([packed.sum((2, 4)).reshape(1, 16), np.ones((1, 16))]).astype(INT32)
    quantized = Node(QuantizeKernel(np.dtype(np.uint8)), [x, constant(0.125, FLOAT32), constant(99, FLOAT32)])
    return [quantized, constant(99, np.uint8), constant(packed), constant(by_column)]


def attention(x, mask, **more):
    keys = concat([x, call("tanh", x)], 1)
    return Node(
        AttentionKernel((1, 0, 2), 0.5, **more), [x, keys, call("neg", keys), mask(transpose(column(keys), (0, 2, 1)))]
    )


def image(x):
    """Of both dims, so that padding lies beside and below it."""
    return reshape(x, (1, *x.shape))


def one_window(x):
    """There is room for more, as the concat's room is that of both parts at their longest."""
    first = slice_axis(x, 1, 0, minimum(x.shape[1], 9 - minimum(x.shape[1], 9)))
    whole = concat([first, slice_axis(build.pad(x, (0, 0, 0), (0, 9, 0)), 1, 0, 9 - first.shape[1])], 1)
    return add(apply(Pool("max", (WHOLE, Sweep(9), WHOLE)), whole), slice_axis(x, 1, 0, 3))


def bottleneck(x):
    depthwise = DepthwiseKernel((Sweep(3, 1, 1, 1),) * 2)
    op = BottleneckKernel(MatmulKernel(4, epilogue=Epilogue(bias=True)), depthwise, MatmulKernel(4), epilogue=JOINED)
    return Node(op, [image(x), weight(1, 4, 16), weight(4), weight(9, 4), weight(1, 4, 16), weight(4), image(x)])


ANY_SIZE = [
    *(lambda x, r=r: build.reduce(r, x, [0, 1]) for r in ("sum", "prod", "max", "min", "mean")),
    lambda x: build.reduce("mean", convert(x, FLOAT16), [1]),
    lambda x: build.reduce("min", call("gt", x, -2), [1]),
    lambda x: build.reduce("max", indices(x), [0]),
    lambda x: apply(Cumulative("sum", 1), x),
    *(lambda x, op=op: apply(op, x) for op in (Softmax((1,)), LogSoftmax((0, 1)), RmsNorm((1, 2), 1e-3))),
    lambda x: apply(LayerNorm((0, 2), 1e-3), x),
    *(lambda x, d=d: apply(ArgSort(1, d), call("select", call("gt", x, 1), math.inf, x)) for d in (False, True)),
    *(lambda x, d=d: apply(ArgSort(0, d), indices(x)) for d in (False, True)),
    lambda x: apply(TopK(1, minimum(x.shape[1], 2), False), x),
    lambda x: apply(Dot.of("bik", "bil", "bkl"), x, call("exp", x)),
    lambda x: apply(Dot.of("bik", "bjk", "bij"), x, x),
    lambda x: apply(ByteDot(Dot.of("bik", "bil", "kl")), *[convert(indices(x), np.int8)] * 2),
    lambda x: apply(
        Attention(Dot.of("bik", "bjk", "bij"), Dot.of("bij", "bjd", "bid"), 1.0), x, x, x, call("gt", column(x), 0)
    ),
    lambda x: concat([x, call("neg", x), x], 1),
    lambda x: concat([build.full((2, *x.shape[1:]), 3, FLOAT32), x, build.full((1, *x.shape[1:]), 5, FLOAT32)], 0),
    lambda x: slice_axis(x, 1, x.shape[1] - 1, x.shape[1], -1),
    lambda x: slice_axis(x, 0, x.shape[0] // 2, x.shape[0] - x.shape[0] // 2),
    lambda x: slice_axis(x, 1, 1, x.shape[1] // 2, 2),
    lambda x: build.pad(x, (1, 0, 0), (2, 1, 1), 7),
    lambda x: build.pad(x, (0, -x.shape[1] % 4, 0), (x.shape[1], 0, 0), -1),
    lambda x: reshape(x, (x.shape[0] * x.shape[1] * 4,)),
    lambda x: reshape(slice_axis(x, 2, 0, 0), (1, x.shape[1], 0)),
    lambda x: reshape(x, (x.shape[1], 2, x.shape[0], 2)),
    lambda x: reshape(transpose(x, (2, 0, 1)), (x.shape[0], 2 * x.shape[1], 2)),
    lambda x: add(x, convert(size(x.shape[0] * 10 + x.shape[1] // 2), FLOAT32)),
    lambda x: add(indices(x), reshape(Node(Iota(x.shape[1], INT64)), (x.shape[1], 1))),
    lambda x: apply(Gather(1), x, indices(column(x))),
    lambda x: apply(GatherElements(0), x, indices(x)),
    lambda x: apply(GatherNd(1), x, indices(slice_axis(x, 2, 0, 2))),
    lambda x: apply(Scatter("add"), x, indices(slice_axis(x, 2, 0, 2)), x),
    lambda x: apply(Scatter("max"), weight(3, 4), indices(column(x)), x),
    lambda x: apply(DynamicSlice((x.shape[0] // 2, x.shape[1], 3)), x, indices(build.reduce("sum", weight(3), []))),
    lambda x: apply(Fourier(2), reshape(x, (*x.shape[:2], 2, 2))),
    lambda x: convolved(x, Sweep(3, 1, 1, 1)),
    lambda x: apply(Pool("sum", (WHOLE, Sweep(2, 1, 0, 2, 2), WHOLE)), x),
    loop,
    branch,
    named,
    lambda x: Node(MatmulKernel(4, epilogue=JOINED), [x, weight(1, 4, 16), weight(4), call("neg", x)]),
    lambda x: Node(NormKernel(True, 1e-3, epilogue=JOINED), [x, weight(4), x]),
    lambda x: Node(GroupNormKernel(2, 1e-3), [x]),
    lambda x: Node(ConvKernel((Sweep(3, 1, 1, 1),), 1, 4, epilogue=JOINED), [x, weight(1, 12, 16), weight(4), x]),
    lambda x: Node(GatherKernel(9), [weight(1, 5, 16), convert(indices(x), INT32)]),
    lambda x: Node(RotaryKernel(True), [x, call("cos", x), build.broadcast(weight(4), x.shape)]),
    lambda x: Node(ByteKernel((), 1, 5), byte_operands(x, 1)),
    lambda x: Node(RequantizingKernel(ByteKernel((), 1, 5), np.dtype(np.int8), 3), byte_operands(x, 1)),
    lambda x: Node(ByteKernel((Sweep(3, 1, 1, 1),), 1, 5), byte_operands(x, 3)),
    lambda x: Node(PlainKernel(Softmax((2,))), [transpose(x, (0, 2, 1))]),
    lambda x: Node(PlainKernel(Concat(1)), [x, x]),
    lambda x: Node(PlainKernel(Transpose((2, 1, 0))), [x]),
    *(lambda x, r=r: Node(PlainKernel(Reduce(r, (1,))), [x]) for r in ("mean", "max")),
    lambda x: attention(x, lambda mask: mask),
    lambda x: Node(
        RecurrentKernel("gru"), [concat([x] * 3, 2), weight(3, 4, 16), weight(12), build.full(x.shape[1:], 1, FLOAT32)]
    ),
    bottleneck,
    *(
        lambda x, t=t: Node(
            WinogradKernel((Sweep(3, 1, 1, 1),) * 2, t, 4, epilogue=JOINED),
            [image(x), weight((t + 2) ** 2, 4, 16), weight(4), image(x)],
        )
        for t in (2, 4)
    ),
    lambda x: Node(ConvKernel((Sweep(2, 1, 2, 1), Sweep(1)), 2, 2), [concat([image(x)] * 2, 0), weight(2, 4, 16)]),
    lambda x: Node(MatmulKernel(3), [build.broadcast(x, (x.shape[1], x.shape[0], *x.shape)), weight(1, 4, 16)]),
    lambda x: Node(NormKernel(False, 1e-3), [build.broadcast(x, (x.shape[1], *x.shape))]),
]
NOT_EMPTY = [
    *(lambda x, r=r: apply(ArgReduce(r, 1), call("select", call("lt", x, 1), -math.inf, x)) for r in ("max", "min")),
    lambda x: slice_axis(x, 1, x.shape[1] - 1, 1),
    lambda x: add(x, slice_axis(x, 1, 0, minimum(x.shape[1], 2 * x.shape[1] - 1))),
    lambda x: convolved(x, Sweep(3, 2, 1, 1)),
    lambda x: convolved(x, same_padding(x.shape[1])),
    lambda x: convolved(x, Sweep(3, 1, 2, 2), spread=(2,)),
    *(
        lambda x, r=r: apply(Pool(r, (Sweep(2, 2, 1, 0), Sweep(3, 1, 1, 1), WHOLE)), x)
        for r in ("max", "mean", "mean_inside")
    ),
    lambda x: apply(Pool("mean_inside", (WHOLE, same_padding(x.shape[1]), WHOLE)), x),
    lambda x: Node(PlainKernel(Pool("mean_inside", (WHOLE, Sweep(3, 2, 1, 1), WHOLE))), [x]),
    lambda x: Node(DepthwiseKernel((same_padding(x.shape[1]),)), [x, weight(4, 4)]),
    lambda x: attention(x, lambda mask: mask),
    # Where a row hides every key, it attends to the true ones alike.
    lambda x: attention(x, lambda mask: call("gt", mask, 0.7), fill=-1e9),
    lambda x: Node(
        RecurrentKernel("lstm"),
        [concat([x] * 4, 2), weight(4, 4, 16), weight(16), *[build.full(x.shape[1:], 1, FLOAT32)] * 2],
    ),
]
FROM_THREE = [
    lambda x: convolved(x, Sweep(2, 1, 0, 0, 2)),
    lambda x: apply(Pool("max", (WHOLE, Sweep(3, 2), WHOLE)), x),
    lambda x: apply(TopK(1, 3), x),
    one_window,
    lambda x: slice_axis(x, 1, x.shape[1] - 3, 2),
    lambda x: apply(Scatter(), x, constant([[-1, -2]], INT64), weight(1, 4)),
]


def graph_of(makers, joined):
    """With `joined`, a reshape has put padding between the true elements of both dims."""
    x = build.parameter("x", TensorType(FLOAT32, (2, N, 2, M, 4) if joined else (N, M, 4)))
    start = reshape(x, (2 * N, 2 * M, 4)) if joined else x
    return Graph((x,), tuple(make(start) for make in makers), tuple(map(str, range(len(makers)))))


def in_bucket(graph, box, monkeypatch):
    monkeypatch.setattr("lowering.runtime.executor.padded_to", poisoned)
    return Program(graph, serving=Serving(buckets=(Bucket(box, graph),)))


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(("makers", "least"), [(ANY_SIZE, 0), (NOT_EMPTY, 1), (FROM_THREE, 3)], ids=["0", "1", "3"])
def test_padding_never_shows(makers, least, joined, monkeypatch):
    graph = graph_of(makers, joined)
    program = in_bucket(graph, {"n": Span(least, 4), "m": Span(least, 6)}, monkeypatch)
    for n, m in itertools.product(range(least, 5), sorted({least, least + 1, 5, 6})):
        x = normal(*((2, n, 2, m, 4) if joined else (n, m, 4)), seed=n + m)
        expected = dict(zip(graph.output_names, evaluate(graph, [x]), strict=True))
        actual = program({"x": x})
        for name, wanted in expected.items():
            assert not difference(actual, {name: wanted}, 1e-2 if wanted.dtype == FLOAT16 else 1e-4), (n, m)
    assert len(program.executables) == 1


def test_a_dim_that_may_be_1_is_broadcast_only_if_it_is(monkeypatch):
    a, b = (build.parameter(name, TensorType(FLOAT32, (dim,))) for name, dim in (("a", N), ("b", M)))
    graph = Graph((a, b), (build.reduce("sum", add(a, b), [0]),), ("y",))
    program = in_bucket(graph, {"n": Span(1, 4), "m": Span(1, 6)}, monkeypatch)
    for n, m in ((1, 5), (3, 1), (3, 3), (1, 1)):
        np.testing.assert_allclose(program({"a": normal(n), "b": normal(m)})["y"], (normal(n) + normal(m)).sum(), 1e-5)
    assert len(program.executables) == 1


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda x: apply(Fourier(1), reshape(x, (*x.shape[:2], 2, 2))), "fourier"),
        (lambda x: named(x, implementation=lambda y: y.sum(1, keepdims=True)), "total"),
    ],
)
def test_an_op_that_cannot_ignore_padding_is_named_and_runs_at_exact_shapes(make, name):
    graph, x = graph_of([make], False), normal(3, 5, 4)
    with pytest.raises(CannotPadError, match=name):
        padded_graph(graph, {"n": Span(1, 4), "m": Span(1, 6)}, kernels=False)
    np.testing.assert_allclose(Program(graph)({"x": x})["0"], evaluate(graph, [x])[0], atol=1e-5)


def test_padding_adds_no_weight():
    table = weight(600, 4)
    graph = graph_of([lambda x: add(x, slice_axis(table, 0, 0, x.shape[1]))], False)
    large = {x for x in padded_graph(graph, {"n": Span(1, 4), "m": Span(1, 300)}, False).weights() if x.small is None}
    assert large == {table.op.weight}


@pytest.mark.parametrize("make", [*NOT_EMPTY, *FROM_THREE, lambda x: reshape(x, (x.shape[0] // 2, 2, *x.shape[1:]))])
def test_conditions_hold_only_where_the_graph_can_be_bound_to_its_own_dims(make):
    graph = graph_of([make], False)
    conditions = Conditions(graph)
    for sizes in ({"n": n, "m": m} for n in range(5) for m in range(5)):
        if conditions.hold(sizes):
            expected = replace(graph.outputs[0].tensor, shape=bind(graph.outputs[0].shape, sizes))
            assert bind_graph(graph, sizes).outputs[0].type == expected
    assert conditions.hold({"n": 4, "m": 4})

"""What exporters leave in a graph: arithmetic on shapes, work on weights alone, and quantization."""

import numpy as np
from onnx import numpy_helper

from tests.fuzz.contractions import linear, matmul
from tests.fuzz.draft import BOOL, FLOAT32, INT64, SYMBOLS, is_static, with_dim
from tests.fuzz.movement import slice_, transpose

LONGEST = 8
"""No symbol is given a larger size."""


def _scalar_size(d, x, axis):
    return d.emit("Gather", [d.emit("Shape", [x], (x.rank,), INT64), d.constant(axis)], ())


def _positions(d, x, axis):
    return d.emit("Range", [d.constant(0), _scalar_size(d, x, axis), d.constant(1)], (x.shape[axis],))


def causal_mask(d, x):
    if d.opset < 11 or x.rank < 2:
        return None
    rows, columns = d.unsqueeze(_positions(d, x, x.rank - 2), 1), _positions(d, x, x.rank - 1)
    return d.where(d.binary("Less", rows, columns, BOOL), d.constant(0, x.dtype), x)


def position_table(d, x):
    """A table cut to the length of the input."""
    if d.opset < 10 or x.rank < 2 or x.shape[-2] not in SYMBOLS or not is_static(x.shape[-1:]):
        return None
    ends = [d.constant([0]), d.size_of(x, x.rank - 2), d.constant([0])]
    return d.binary("Add", x, d.emit("Slice", [d.weight((LONGEST, x.shape[-1]), x.dtype), *ends], x.shape[-2:]))


def filled_like(d, x):
    if d.opset < 9 or not x.rank:
        return None
    fill = numpy_helper.from_array(np.full(1, d.pick(0, 1, 1, 2), x.dtype))
    filled = d.emit("ConstantOfShape", [d.emit("Shape", [x], (x.rank,), INT64)], x.shape, x.dtype, value=fill)
    return d.binary(d.pick("Add", "Mul"), x, filled)


def scale_by_size(d, x):
    if not x.rank:
        return None
    size = d.binary("Add", _scalar_size(d, x, d.rng.randrange(x.rank)), 1)
    return d.binary("Div", x, d.cast(size, x.dtype))


def cut_by_size(d, x):
    """Bounds computed from a size, which may be negative or past the end."""
    if d.opset < 10 or not x.rank:
        return None
    axis = d.rng.randrange(x.rank)
    size = d.size_of(x, d.pick(axis, axis, d.rng.randrange(x.rank)))
    bound = d.binary(d.pick("Sub", "Div", "Mul"), size, d.pick(2, 3))
    ends = d.pick([d.constant([0]), bound], [bound, d.constant([99])])
    return d.emit("Slice", [x, *ends, d.constant([axis])], with_dim(x.shape, axis, d.derived_dim()), exact=True)


def worked_weight(d, x):
    """A weight that is moved or scaled before its use."""
    if not x.is_float or x.rank < 2 or not is_static(x.shape[-1:]):
        return None
    weight = d.weight((x.shape[-1], x.shape[-1]), x.dtype, x.shape[-1] ** -0.5)
    if d.chance(0.3):
        row = d.weight((1, x.shape[-1]), x.dtype)
        weight = d.binary("Mul", d.swap_last(row), row)
    weight = d.binary("Mul", transpose(d, weight), d.nonzero(d.smaller_shape(weight.shape), x.dtype))
    return matmul(d, x, weight)


def part_of_a_layer(d, x):
    """A layer of which only a slice is used."""
    if not x.is_float or not x.rank or not is_static(x.shape[-1:]):
        return None
    y = linear(d, x, d.pick(x.shape[-1], 4))
    if d.chance(0.5):
        y = d.emit("Softmax", [y], axis=y.rank - 1) if d.chance(0.5) else d.emit("Tanh", [y])
    return slice_(d, transpose(d, y) or y if d.chance(0.3) else y)


def quantized(d, x):
    """Scales are powers of two, so that no runtime rounds a quotient differently."""
    if d.opset < 13 or x.dtype != FLOAT32 or not x.rank or not is_static(x.shape[-1:]):
        return None
    small = np.dtype(d.pick("i1", "u1"))
    if x.exact:
        parameters = [d.constant(2.0 ** -d.pick(2, 6), FLOAT32), d.constant(d.pick(0, 3, 100), small)]
        x = d.emit(
            "DequantizeLinear", [d.emit("QuantizeLinear", [x, *parameters], dtype=small), *parameters], dtype=FLOAT32
        )
    width = d.pick(x.shape[-1], 3)
    weight = d.constant(d.numbers.integers(0, 100, (x.shape[-1], width)), small)
    each = d.pick((), (width,))
    parameters = [d.constant(2.0 ** d.numbers.integers(-8, -5, each), FLOAT32), d.constant(np.full(each, 50), small)]
    return matmul(d, x, d.emit("DequantizeLinear", [weight, *parameters], dtype=FLOAT32, axis=1))


STEPS = {
    "sizes": [causal_mask, position_table, filled_like, scale_by_size, cut_by_size, cut_by_size],
    "weights": [worked_weight, part_of_a_layer, part_of_a_layer, quantized],
}

"""An ONNX graph under construction, which knows each value's shape and how each opset writes an op."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper, numpy_helper

FLOAT16, FLOAT32, FLOAT64, INT32, INT64, BOOL = map(np.dtype, ("f2", "f4", "f8", "i4", "i8", "?"))
SYMBOLS = ("n", "m")
TYPICAL_SIZE = 4
# Few sizes, so that equal dims, which hide swapped axes from shape checks, are common.
SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 6, 8)


@dataclass(frozen=True)
class Value:
    """A dim is a number, a symbol, or any other string for a size that depends on symbols."""

    name: str
    dtype: np.dtype
    shape: tuple
    exact: bool = False
    """Whether every correct runtime gives the same bits. Only such values may meet a step function."""

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(dim if isinstance(dim, int) else TYPICAL_SIZE for dim in self.shape)

    @property
    def is_float(self):
        return self.dtype.kind == "f"

    def static_axes(self):
        return [axis for axis, dim in enumerate(self.shape) if isinstance(dim, int)]


def is_static(shape):
    return all(isinstance(dim, int) for dim in shape)


def is_declarable(shape):
    return all(isinstance(dim, int) or dim in SYMBOLS for dim in shape)


def with_dim(shape, axis, dim):
    return (*shape[:axis], dim, *shape[axis + 1 :])


def broadcast(*shapes):
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes], strict=True)
    return tuple(next((dim for dim in column if dim != 1), 1) for column in columns)


class Draft:
    def __init__(self, seed, opset, dtype, symbolic):
        self.rng = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset, self.float, self.symbolic = opset, dtype, symbolic
        self.nodes, self.initializers, self.inputs = [], [], []
        self.pool = []
        """The values that later steps may read."""
        self.terminals = []
        """Outputs that may hold NaN, which runtimes pass through later ops in different ways."""
        self.weights = []
        self.never_empty = set()
        """The symbols for which size 0 has no defined result."""
        self.seed, self._names = seed, 0

    # Choices

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        return self.rng.choice(choices)

    def dim(self):
        return self.pick(*SYMBOLS) if self.symbolic and self.chance(0.3) else self.pick(*SIZES)

    def signed(self, axis, rank):
        """An axis, counted from either end."""
        return axis - rank if self.opset >= 11 and self.chance(0.4) else axis

    def some_axes(self, axes):
        return sorted(self.rng.sample(list(axes), min(len(axes), self.pick(1, 1, 1, 2, 2, 3))))

    # Leaves

    def name(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}_{self.seed}"

    def derived_dim(self):
        return self.name("size")

    def input(self, shape, dtype=None):
        """A new input. Dims that an input cannot declare become 1."""
        shape = tuple(dim if isinstance(dim, int) or dim in SYMBOLS else 1 for dim in shape)
        self.inputs.append(Value(self.name("in"), dtype or self.float, shape, exact=True))
        return self.inputs[-1]

    def constant(self, array, dtype=INT64):
        array = np.asarray(array, dtype)
        value = Value(self.name("c"), array.dtype, array.shape, exact=True)
        if (self.opset >= 9 or value.is_float) and self.chance(0.2):
            self.nodes.append(helper.make_node("Constant", [], [value.name], value=numpy_helper.from_array(array)))
        else:
            self.initializers.append(numpy_helper.from_array(array, value.name))
        return value

    def weight(self, shape, dtype, scale=1.0):
        """Random numbers, or now and then a weight that is already in use."""
        tied = [weight for weight in self.weights if (weight.shape, weight.dtype) == (tuple(shape), dtype)]
        if tied and self.chance(0.3):
            return self.pick(*tied)
        numbers = self.numbers.normal(0, scale, shape) if dtype.kind == "f" else self.numbers.integers(-4, 5, shape)
        self.weights.append(self.constant(numbers, dtype))
        return self.weights[-1]

    def nonzero(self, shape, dtype, signs=(1, 1, -1)):
        sizes = self.numbers.uniform(0.5, 2, shape) if dtype.kind == "f" else self.numbers.integers(1, 5, shape)
        return self.constant(sizes * self.numbers.choice(signs, shape), dtype)

    def smaller_shape(self, shape):
        """A static shape that broadcasts to `shape`: a scalar, one axis, or several."""
        kept = self.pick([], [len(shape) - 1], [len(shape) - 1], [1], self.some_axes(range(len(shape))))
        dims = [dim if axis in kept and isinstance(dim, int) else 1 for axis, dim in enumerate(shape)]
        while dims and dims[0] == 1 and self.chance(0.8):
            dims.pop(0)
        return tuple(dims)

    # Ops

    def emit(self, op, inputs, shape=None, dtype=None, exact=False, **attributes):
        """Add a node whose result has the shape and type of its first input, unless others are given."""
        first = inputs[0]
        dtype = dtype or first.dtype
        exact = dtype.kind != "f" or (exact and all(value.exact for value in inputs if value))
        result = Value(self.name("v"), dtype, first.shape if shape is None else tuple(shape), exact)
        names = [value.name if value else "" for value in inputs]
        self.nodes.append(helper.make_node(op, names, [result.name], name=self.name(op), **attributes))
        return result

    def emit_split(self, x, axis, sizes):
        lists, attributes = self._lists(13, split=sizes)
        parts = [replace(x, name=self.name("v"), shape=with_dim(x.shape, axis, size)) for size in sizes]
        inputs, outputs = [value.name for value in (x, *lists)], [part.name for part in parts]
        self.nodes.append(helper.make_node("Split", inputs, outputs, axis=self.signed(axis, x.rank), **attributes))
        return parts

    def _lists(self, since, **lists):
        """Integer lists are attributes in old opsets, and inputs from opset `since` on."""
        return ([self.constant(items) for items in lists.values()], {}) if self.opset >= since else ([], lists)

    def emit_lists(self, op, x, shape, since, lists, exact=True, **attributes):
        inputs, listed = self._lists(since, **lists)
        return self.emit(op, [x, *inputs], shape, exact=exact, **listed, **attributes)

    def binary(self, op, a, b, dtype=None):
        """Numbers stand for constants. Commutative ops get their operands in either order."""
        a = a if isinstance(a, Value) else self.constant(a, b.dtype)
        b = b if isinstance(b, Value) else self.constant(b, a.dtype)
        if op in ("Add", "Mul", "Max", "Min") and self.chance(0.3):
            a, b = b, a
        return self.emit(op, [a, b], broadcast(a.shape, b.shape), dtype, exact=op in ("Max", "Min"))

    def where(self, condition, a, b):
        return self.emit("Where", [condition, a, b], broadcast(condition.shape, a.shape, b.shape), a.dtype, exact=True)

    def cast(self, x, dtype):
        return self.emit("Cast", [x], dtype=dtype, exact=True, to=helper.np_dtype_to_tensor_dtype(dtype))

    def transpose(self, x, order):
        return self.emit("Transpose", [x], [x.shape[axis] for axis in order], exact=True, perm=list(order))

    def swap_last(self, x):
        return self.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def unsqueeze(self, x, axis):
        shape = (*x.shape[:axis], 1, *x.shape[axis:])
        return self.emit_lists("Unsqueeze", x, shape, 13, {"axes": [self.signed(axis, x.rank + 1)]})

    def reduce(self, op, x, axes, keep=True):
        shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keep or axis not in axes]
        lists = {"axes": [self.signed(axis, x.rank) for axis in axes]}
        since, exact = 13 if op == "ReduceSum" else 18, op in ("ReduceMax", "ReduceMin")
        return self.emit_lists(op, x, shape, since, lists, exact, keepdims=int(keep))

    def size_of(self, x, axis):
        """The size of an axis as a vector of one integer, the way exporters compute it."""
        if self.opset >= 15 and self.chance(0.5):
            return self.emit("Shape", [x], (1,), INT64, start=axis, end=axis + 1)
        shape = self.emit("Shape", [x], (x.rank,), INT64)
        return self.unsqueeze(self.emit("Gather", [shape, self.constant(axis)], ()), 0)

    def shape_vector(self, dims, x):
        """`dims` as a vector. Its symbolic entries are read from `x`."""
        if is_static(dims):
            return self.constant(dims)
        parts = [self.constant([dim]) if isinstance(dim, int) else self.size_of(x, x.shape.index(dim)) for dim in dims]
        return self.emit("Concat", parts, (len(dims),), axis=0)

    def reshape(self, x, shape):
        """A new shape may have one symbolic dim that `x` lacks."""
        written = [dim if isinstance(dim, int) or dim in x.shape else -1 for dim in shape]
        if self.opset >= 14 and -1 not in written and self.chance(0.5):
            return self.emit("Reshape", [x, self.shape_vector(written, x)], shape, exact=True, allowzero=1)
        for axis, (old, new) in enumerate(zip(x.shape, shape, strict=False)):
            if old == new and self.chance(0.5):
                written[axis] = 0
        if shape and -1 not in written and self.chance(0.3):
            written[self.rng.randrange(len(shape))] = -1
        if any(isinstance(dim, str) and x.shape[axis : axis + 1] != (dim,) for axis, dim in enumerate(written)) or (
            -1 in written and not is_static([dim for dim, word in zip(shape, written, strict=True) if word != -1])
        ):
            # At size 0 the computed 0 would mean "copy that axis", and -1 could stand for anything.
            self.never_empty.update(SYMBOLS)
        return self.emit("Reshape", [x, self.shape_vector(written, x)], shape, exact=True)

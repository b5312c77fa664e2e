"""Matmuls, convolutions and pools."""

import math
import string

from tests.fuzz.arithmetic import scale_or_bias
from tests.fuzz.draft import FLOAT64, SIZES, SYMBOLS, broadcast, is_declarable, is_static, with_dim
from tests.fuzz.movement import pad_axes


def matmul(d, a, b):
    return d.emit("MatMul", [a, b], (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], b.shape[-1]))


def operand(d, shape, dtype, depth):
    """A weight or an input of this shape, or None where neither can have it."""
    if is_static(shape) and d.chance(0.75):
        return d.weight(shape, dtype, depth**-0.5 if isinstance(depth, int) else 1)
    return d.input(shape, dtype) if is_declarable(shape) else None


def linear(d, x, width):
    depth = x.shape[-1]
    if d.chance(0.3):
        y = matmul(d, x, d.swap_last(d.weight((width, depth), x.dtype, depth**-0.5)))
    else:
        y = matmul(d, x, d.weight((depth, width), x.dtype, depth**-0.5))
    return d.binary("Add", y, d.weight((width,), x.dtype)) if d.chance(0.5) else y


def dot(d, x):
    if not x.rank or (not x.is_float and d.opset < 9):
        return None
    if x.rank > 1 and d.chance(0.15):
        return matmul(d, x, d.swap_last(x))
    batch = d.pick((), (), x.shape[:-2], d.smaller_shape(x.shape[:-2]))
    if x.rank > 1 and d.chance(0.25):
        left = operand(d, (*batch, d.pick(*SIZES), x.shape[-2]), x.dtype, x.shape[-2])
        return left and matmul(d, left, x)
    if d.chance(0.1):
        vector = operand(d, x.shape[-1:], x.dtype, x.shape[-1])
        return vector and d.emit("MatMul", [x, vector], x.shape[:-1])
    right = operand(d, (*batch, x.shape[-1], d.dim()), x.dtype, x.shape[-1])
    return right and matmul(d, x, right)


def gemm(d, x):
    if x.rank != 2 or not x.is_float:
        return None
    flip_a, flip_b, width = d.pick(0, 0, 1), d.pick(0, 1), d.pick(*SIZES)
    rows, depth = x.shape[::-1] if flip_a else x.shape
    right = operand(d, (width, depth) if flip_b else (depth, width), x.dtype, depth)
    bias = [d.weight(d.smaller_shape((rows, width)), x.dtype)] if d.opset < 11 or d.chance(0.7) else []
    scales = {"alpha": d.pick(1.0, 1.0, 0.5), "beta": d.pick(1.0, 1.0, -2.0)}
    return right and d.emit("Gemm", [x, right, *bias], (rows, width), transA=flip_a, transB=flip_b, **scales)


def einsum(d, x):
    if d.opset < 12 or not x.is_float or not 0 < x.rank < 5:
        return None
    if not is_declarable(x.shape):
        return None
    d.never_empty.update(SYMBOLS if not is_static(x.shape) else ())  # ONNX Runtime's Einsum divides by a size.
    dims = dict(zip(string.ascii_lowercase, x.shape, strict=False))
    left = list(dims)
    shared = [left[axis] for axis in d.some_axes(range(x.rank))]
    summed = [letter for letter in shared if d.chance(0.7)]
    dims |= {letter: d.pick(1, 2, 3) for letter in d.pick("", "y", "y", "yz")}
    right = shared + [letter for letter in dims if letter not in left]
    result = [letter for letter in dims if letter not in summed]
    d.rng.shuffle(right)
    d.rng.shuffle(result)
    other = operand(d, [dims[letter] for letter in right], x.dtype, 4)
    equation = f"{''.join(left)},{''.join(right)}->{''.join(result)}"
    return other and d.emit("Einsum", [x, other], [dims[letter] for letter in result], equation=equation)


def siblings(d, x):
    """Matmuls that share an input, as Q, K and V or a gated layer do."""
    if not (x.is_float and x.rank and isinstance(x.shape[-1], int)):
        return None
    width = d.pick(*SIZES)
    first, second = linear(d, x, width), linear(d, x, width)
    if d.chance(0.6):
        d.pool.append(linear(d, x, d.pick(*SIZES)))
    if d.chance(0.5):
        return d.binary("Mul", d.emit("Sigmoid", [first]), second)
    d.pool.append(first)
    return second


def as_image(d, x):
    """`x` with a batch, static channels and one to three spatial axes."""
    if not x.is_float or x.dtype == FLOAT64 or not 3 <= x.rank <= 5:
        return None
    if d.chance(0.2):
        x = d.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])
    if not isinstance(x.shape[1], int) or not is_declarable(x.shape[2:]):
        return None
    d.never_empty.update(x.shape[2:])
    return pad_axes(d, x, range(2, x.rank)) if is_static(x.shape[2:]) and d.chance(0.2) else x


def _window(d, sizes, kernel, strides, dilations):
    """Padding under which the window fits at least once, and the sizes of the result."""
    style = d.pick("none", "none", "same", "same", "any")
    low, high, result = [], [], []
    for size, taps, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True):
        reach = (taps - 1) * dilation + 1
        before, after = (0, 0) if style == "none" else (d.rng.randrange(taps), d.rng.randrange(taps))
        if style == "same" or (size if isinstance(size, int) else 1) + before + after < reach:
            before, after = reach // 2, (reach - 1) // 2
        low.append(before)
        high.append(after)
        if isinstance(size, int):
            result.append((size + before + after - reach) // stride + 1)
        else:
            result.append(size if (stride, before + after + 1) == (1, reach) else d.derived_dim())
    return low + high, result


def _epilogue(d, y):
    if d.chance(0.3):
        y = batch_norm(d, y)
    return scale_or_bias(d, y) if d.chance(0.2) else y


def _groups(d, channels):
    return d.pick(*[groups for groups in range(1, channels + 1) if channels % groups == 0])


def conv(d, x):
    x = as_image(d, x)
    if not x:
        return None
    batch, channels, *sizes = x.shape
    kind = d.pick("depthwise", "depthwise", "pointwise", "pointwise", "patch", "plain", "plain", "grouped")
    groups = {"depthwise": channels, "grouped": _groups(d, channels)}.get(kind, 1)
    width = groups * (d.pick(1, 1, 1, 2) if groups > 1 else d.pick(*SIZES))
    kernel = [1 if kind == "pointwise" else d.pick(1, 2, 3, 3, 3) for _ in sizes]
    strides = kernel if kind == "patch" else [d.pick(1, 1, 1, 2, 3) for _ in sizes]
    dilations = [d.pick(1, 1, 1, 1, 1, 2) for _ in sizes]
    pads, result = _window(d, sizes, kernel, strides, dilations)
    padding = {"pads": pads}
    if is_static(sizes) and max(dilations) == 1 and kind != "pointwise" and max(strides) < 3 and d.chance(0.1):
        padding = {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER")}
        result = [-(-size // stride) for size, stride in zip(sizes, strides, strict=True)]
    inputs = [x, operand(d, (width, channels // groups, *kernel), x.dtype, channels // groups * math.prod(kernel))]
    inputs += [d.weight((width,), x.dtype)] if d.chance(0.6) else []
    attributes = {"group": groups, "strides": strides, "dilations": dilations, "kernel_shape": kernel}
    return _epilogue(d, d.emit("Conv", inputs, (batch, width, *result), **attributes, **padding))


def conv_transpose(d, x):
    x = as_image(d, x)
    if not x or not is_static(x.shape[2:]) or x.size > 300:
        return None
    batch, channels, *sizes = x.shape
    groups, each = _groups(d, channels), d.pick(1, 2, 3)
    kernel, strides = [d.pick(1, 2, 3) for _ in sizes], [d.pick(1, 2) for _ in sizes]
    dilations = [d.pick(1, 1, 2) for _ in sizes]
    low, high = ([d.rng.randint(0, (taps - 1) // 2) for taps in kernel] for _ in range(2))
    extra = [d.rng.randrange(stride) for stride in strides]
    result = [
        (sizes[i] - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 - low[i] - high[i] + extra[i]
        for i in range(len(sizes))
    ]
    inputs = [x, operand(d, (channels, each, *kernel), x.dtype, channels)]
    inputs += [d.weight((groups * each,), x.dtype)] if d.chance(0.5) else []
    attributes = {"strides": strides, "dilations": dilations, "pads": low + high, "output_padding": extra}
    return _epilogue(d, d.emit("ConvTranspose", inputs, (batch, groups * each, *result), group=groups, **attributes))


def pool(d, x):
    x = as_image(d, x)
    if not x:
        return None
    sizes = x.shape[2:]
    if d.chance(0.2):
        return d.emit(d.pick("GlobalAveragePool", "GlobalMaxPool"), [x], (*x.shape[:2], *[1] * len(sizes)))
    kernel, strides = [d.pick(1, 2, 3) for _ in sizes], [d.pick(1, 2) for _ in sizes]
    pads, result = _window(d, sizes, kernel, strides, [1] * len(sizes))
    op, options = d.pick(("MaxPool", {}), ("AveragePool", {"count_include_pad": d.pick(0, 1)}))
    return d.emit(op, [x], (*x.shape[:2], *result), kernel_shape=kernel, strides=strides, pads=pads, **options)


def batch_norm(d, x):
    if not x.is_float or x.rank < 2 or not isinstance(x.shape[1], int):
        return None
    shape = x.shape[1:2]
    statistics = [d.weight(shape, x.dtype) for _ in range(3)] + [d.nonzero(shape, x.dtype, signs=(1,))]
    return d.emit("BatchNormalization", [x, *statistics], epsilon=d.pick(1e-5, 0.125))


def residual(d, x):
    """Channels last around a matmul, added back to the image."""
    if not (x.is_float and x.rank >= 3 and isinstance(x.shape[1], int)):
        return None
    y = linear(d, d.transpose(x, [0, *range(2, x.rank), 1]), x.shape[1])
    y = d.transpose(y, [0, x.rank - 1, *range(1, x.rank - 1)])
    if d.chance(0.7):
        return d.binary("Add", x, y)
    return d.emit("Concat", [x, y], with_dim(x.shape, 1, 2 * x.shape[1]), axis=1)


STEPS = {
    "dots": [dot, dot, dot, gemm, einsum, siblings],
    "images": [conv, conv, conv, conv, conv_transpose, pool, batch_norm, residual],
}

"""Ops with many attributes, drawn at random and compared with ONNX Runtime, at fixed and at symbolic sizes."""

import numpy as np
import pytest

from eaves.frontends.onnx_runtime import Session
from eaves.frontends.source import CannotRunError
from tests.eaves.frontends.onnx.reading import evaluated, one_node, read
from tests.eaves.models import assert_matches

DRAWS = 25


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def ints(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def window(self, rank, dilated=True):
        kernel = self.ints(1, 3, rank)
        attributes = {"kernel_shape": kernel, "strides": self.ints(1, 3, rank)}
        if self.pick(0, 0, 1):
            return attributes | {"auto_pad": self.pick("VALID", "SAME_UPPER", "SAME_LOWER")}
        pads = [int(self.rng.integers(size)) for size in kernel * 2]
        return attributes | {"pads": pads} | ({"dilations": self.ints(1, 2, rank)} if dilated else {})


def conv(d):
    rank, groups = d.pick(1, 2, 3), d.pick(1, 2)
    window = d.window(rank)
    kernel = d.floats(3 * groups, 2, *window["kernel_shape"])
    x = d.floats(2, 2 * groups, *d.ints(5, 8, rank))
    return "Conv", [x, kernel, d.floats(3 * groups)], window | {"group": groups}


def conv_transpose(d):
    rank, groups = d.pick(1, 2), d.pick(1, 2)
    window, x = d.window(rank), d.floats(2, 2 * groups, *d.ints(3, 6, rank))
    if d.pick(0, 0, 1):
        window["output_shape"] = [
            size * stride - d.pick(0, 1) for size, stride in zip(x.shape[2:], window["strides"], strict=True)
        ]
    else:
        window["output_padding"] = [int(d.rng.integers(stride)) for stride in window["strides"]]
    return "ConvTranspose", [x, d.floats(2 * groups, 3, *window["kernel_shape"])], window | {"group": groups}


def pool(d):
    rank, op = d.pick(1, 2, 3), d.pick("MaxPool", "AveragePool", "LpPool")
    extra = {
        "MaxPool": {"outputs": 2, "storage_order": d.pick(0, 1)},
        "AveragePool": {"count_include_pad": d.pick(0, 1)},
        "LpPool": {"p": d.pick(1, 2, 3)},
    }[op]
    window = d.window(rank, dilated=not extra.get("count_include_pad"))
    if "auto_pad" in window:
        # Where a stride passes the kernel, ONNX Runtime pads by a negative amount.
        window["strides"] = list(map(min, window["strides"], window["kernel_shape"]))
    return op, [d.floats(2, 2, *d.ints(5, 9, rank))], window | extra | {"ceil_mode": d.pick(0, 1)}


def resize(d):
    x, mode = d.floats(1, 2, *d.ints(2, 9, 2)), d.pick("nearest", "linear", "cubic")
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": d.pick(
            "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
        ),
        "nearest_mode": d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "exclude_outside": d.pick(0, 1) if mode == "cubic" else 0,
    }
    if d.pick(0, 1):
        return "Resize", [x, None, None, [1, 2, *d.ints(1, 14, 2)]], attributes
    return "Resize", [x, None, np.float32([1, 1, *(d.pick(0.5, 0.75, 1.5, 2, 3) for _ in range(2))])], attributes


def old_resize(d):
    op, opset = d.pick(("Upsample", 9), ("Resize", 10))
    scales = np.float32([1, 1, *(d.pick(1, 1.5, 2, 3, 0.5 if opset == 10 else 2.5) for _ in range(2))])
    return op, [d.floats(1, 2, *d.ints(2, 7, 2)), scales], {"opset": opset, "mode": d.pick("nearest", "linear")}


def slices(d):
    bounds = [[d.pick(*range(-7, 8), 2**63 - 1, -(2**63)) for _ in range(2)] for _ in range(2)]
    steps = [d.pick(-3, -1, 1, 1, 2) for _ in range(2)]
    return "Slice", [d.floats(2, 3, *d.ints(0, 5, 2)), *bounds, d.pick([2, 3], [-1, 2]), steps], {}


def pad(d):
    amounts = [0, 0, *d.ints(-1, 2, 2), 0, 0, *d.ints(-1, 2, 2)]
    return "Pad", [d.floats(1, 2, 5, 6), amounts], {"mode": d.pick("constant", "edge", "reflect", "wrap")}


def grid_sample(d):
    rank = d.pick(2, 3)
    attributes = {
        "mode": d.pick("nearest", "linear", "cubic" if rank == 2 else "linear"),
        "padding_mode": d.pick("zeros", "border", "reflection"),
        "align_corners": d.pick(0, 1),
    }
    return "GridSample", [d.floats(2, 3, *d.ints(2, 5, rank)), d.floats(2, *[3] * rank, rank)], attributes


def roi_align(d):
    boxes = np.sort(np.abs(d.floats(3, 2, 2)) * 5, axis=1).reshape(3, 4)
    attributes = {
        "mode": d.pick("avg", "max"),
        "coordinate_transformation_mode": d.pick("half_pixel", "output_half_pixel"),
        "opset": 16,
        "sampling_ratio": d.pick(1, 2),
        "spatial_scale": d.pick(1.0, 0.5),
    }
    return "RoiAlign", [d.floats(2, 2, 6, 7), boxes, [1, 0, 1]], attributes | {"output_height": 2, "output_width": 3}


def recurrent(d):
    op, gates, usual = d.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction, sides = d.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    optional = [d.floats(sides, 6 * gates), np.int32(d.ints(0, 4, 2)), d.floats(sides, 2, 3)]
    attributes = {"hidden_size": 3, "direction": direction, "outputs": 2}
    if op == "LSTM":
        optional += [d.floats(sides, 2, 3), d.floats(sides, 9)]
        attributes |= {"input_forget": d.pick(0, 1), "outputs": 3}
    if op == "GRU":
        attributes["linear_before_reset"] = d.pick(0, 1)
    if d.pick(0, 1):
        attributes["clip"] = 0.75
    if d.pick(0, 1):
        attributes["activations"] = [d.pick("Tanh", "Sigmoid", "Softsign", "Relu") for _ in range(usual * sides)]
    weights = d.floats(sides, 3 * gates, 5), d.floats(sides, 3 * gates, 3)
    return op, [d.floats(4, 2, 5), *weights, *(d.pick(value, None) for value in optional)], attributes


def quantize(d):
    dtype, shape = d.pick(np.int8, np.uint8, np.int16), d.pick((), (3,))
    scale, zero = np.full(shape, d.pick(0.1, 0.5, 41), np.float32), np.full(shape, d.pick(0, 3), dtype)
    return "QuantizeLinear", [np.float32(d.ints(-600, 600, (2, 3, 4))) / 2 * scale.flat[0], scale, zero], {}


def integer_conv(d):
    window = d.window(2)
    x, kernel = np.uint8(d.ints(0, 255, (1, 2, 6, 7))), np.uint8(d.ints(0, 255, (3, 2, *window["kernel_shape"])))
    return "ConvInteger", [x, kernel, np.uint8(117), np.uint8(9)], window


def einsum(d):
    equation, *shapes = d.pick(
        ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("bii,ij->jb", (2, 3, 3), (3, 4)),
        ("ab,bc,cd,a->d", (2, 3), (3, 4), (4, 5), (2,)),
        ("Ba,c", (2, 3), (4,)),
        ("abc,abd->d", (2, 3, 4), (2, 1, 5)),
        ("i...j->j...", (2, 3, 4, 5)),
    )
    return "Einsum", [d.floats(*shape) for shape in shapes], {"equation": equation}


KINDS = [conv, conv_transpose, pool, resize, old_resize, slices, pad, grid_sample, roi_align, recurrent]
KINDS += [quantize, integer_conv, einsum]


def compare(kind, seed):
    """Whether ONNX Runtime could run the draw."""
    op, operands, attributes = kind(Draw(seed))
    inputs = {"x": operands[0]}
    try:
        expected = Session(one_node(op, *operands, **attributes).SerializeToString())(inputs)
    except CannotRunError:
        return False
    for dynamic in ((), (0, 1) if kind is recurrent else (0, 2, 3)):
        assert_matches(evaluated(read(one_node(op, *operands, **attributes, dynamic=dynamic)), inputs), expected)
    return True


@pytest.mark.parametrize("kind", KINDS)
def test_random_attributes_match_onnx_runtime(kind):
    assert sum(compare(kind, seed) for seed in range(DRAWS)) > DRAWS / 2

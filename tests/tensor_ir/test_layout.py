import itertools

import numpy as np
import pytest

from eaves.frontends.layouts import convert_array
from tensor_ir import build
from tensor_ir.dims import symbol
from tensor_ir.evaluate import evaluate
from tensor_ir.graph import Graph
from tensor_ir.layout import LayoutChange, LayoutError, layout_transform
from tensor_ir.types import FLOAT32, TensorType

PLAIN = np.arange(8 * 12 * 3, dtype=np.float32).reshape(8, 12, 3)
o, i, w = np.indices(PLAIN.shape)
PLACES = {
    "OIW": (o, i, w),
    "WOI": (w, o, i),
    "OIW4i": (o, i // 4, w, i % 4),
    "OWI4i": (o, w, i // 4, i % 4),
    "OIW6i": (o, i // 6, w, i % 6),
    "OIW1w": (o, i, w, 0 * w),
    "4iOIW": (i % 4, o, i // 4, w),
    "OIW4i4o": (o // 4, i // 4, w, i % 4, o % 4),
    "OIW3i8o2i": (o // 8, i // 6, w, i // 2 % 3, o % 8, i % 2),
}


def laid_out(layout):
    array = np.empty([place.max() + 1 for place in PLACES[layout]], np.float32)
    array[PLACES[layout]] = PLAIN
    return array


def parameter(*shape):
    return build.parameter("x", TensorType(FLOAT32, shape))


def test_every_element_lands_where_the_layout_says():
    for source, target in itertools.product(PLACES, repeat=2):
        given, change = laid_out(source), LayoutChange.parse(f"{source}->{target}")
        x = parameter(*given.shape)
        (found,) = evaluate(Graph((x,), (layout_transform(x, str(change)),)), [given])
        np.testing.assert_array_equal(found, laid_out(target), err_msg=str(change), strict=True)
        np.testing.assert_array_equal(convert_array(given, change), laid_out(target), err_msg=str(change), strict=True)


def test_empty_and_symbolic_axes():
    assert convert_array(np.zeros((0, 8, 2)), LayoutChange.parse("NCW->NCW4c")).shape == (0, 2, 2, 4)
    n = symbol("n")
    assert layout_transform(parameter(n, 8 * n), "NC->NC4c").shape == (n, 2 * n, 4)


@pytest.mark.parametrize(
    ("change", "shape", "message"),
    [
        ("NC->NC4c", (1, 6), "size 6, which the block of 4"),
        ("NC4c->NC8c", (1, 3, 4), "size 12, which the block of 8"),
        ("NC->NC4c", (1, symbol("c")), "dynamic size c, which the block of 4"),
        ("NC4c->NC", (1, 2, 8), "block of 4 on axis 2, but .* has 8"),
        ("NCHW->NHWC", (1, 2), "4 axes, but"),
        ("NHWC", (), "two layouts and an arrow"),
        ("nchw->nhwc", (), "not a layout"),
        ("NC->NC0c", (), "not a layout"),
        ("NCC->NC", (), "axis C once, not 2"),
        ("NC->NC4w", (), "axis W once, not 0"),
        ("NCH->NCW", (), "only one has H, W"),
    ],
)
def test_refusals(change, shape, message):
    with pytest.raises(LayoutError, match=message):
        layout_transform(parameter(*shape), change)

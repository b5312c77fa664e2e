"""The converters, a file per family of ops. Each registers itself when its module is imported."""

from eaves.formats.onnx.call import CONVERTERS
from eaves.formats.onnx.ops import (
    control,
    elementwise,
    indexing,
    norms,
    products,
    reductions,
    shapes,
    slicing,
    windows,
)

__all__ = [
    "CONVERTERS",
    "control",
    "elementwise",
    "indexing",
    "norms",
    "products",
    "reductions",
    "shapes",
    "slicing",
    "windows",
]

"""Each heavy ONNX op, alone in a model, beside ONNX Runtime, over its usual and its odd attributes.

Usage: python benchmarks/cliffs.py [WORD...] [--runs N] [--skip-rules NAME...]

With WORDs, only the cases whose names contain one of them are timed. Those over twice as slow are marked, and make
the exit status 1. The sizes are large enough that the overhead of a call does not decide.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from tables import header, row

import eaves
from eaves.frontends.onnx_runtime import Session
from eaves.timing import time_alternately
from lowering.runtime.buffers import to_device

CLIFF = 2


@dataclass(frozen=True)
class Drawn:
    """Random values: normal floats, or indices below `limit`. They are an input, unless `fixed`."""

    shape: tuple[int, ...]
    fixed: bool = False
    limit: int | None = None
    distinct: bool = False
    dtype: str = "float32"

    def draw(self, random: np.random.Generator) -> np.ndarray:
        if self.limit is None:
            scale = math.prod(self.shape[1:]) ** -0.5 if self.fixed else 1
            return (scale * random.standard_normal(self.shape)).astype(self.dtype)
        if self.distinct:
            orders = np.argsort(random.random((*self.shape[:-1], self.limit)))
            return np.ascontiguousarray(orders[..., : self.shape[-1]])
        return random.integers(self.limit, size=self.shape)


def x(*shape: int, dtype: str = "float32") -> Drawn:
    return Drawn(shape, dtype=dtype)


def w(*shape: int) -> Drawn:
    return Drawn(shape, fixed=True)


def places(limit: int, *shape: int, distinct: bool = False) -> Drawn:
    return Drawn(shape, limit=limit, distinct=distinct)


class Case:
    """One node. An operand is `Drawn`, a constant, or None where it is left out."""

    def __init__(self, op: str, label: str, *operands: Any, outputs: int = 1, **attributes: Any) -> None:
        self.name, self._op, self._operands = f"{op} {label}".strip(), op, operands
        self._outputs, self._attributes = [f"y{n}" for n in range(outputs)], attributes

    def build(self) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        random, helper = np.random.default_rng(0), onnx.helper
        names = ["" if operand is None else f"x{n}" for n, operand in enumerate(self._operands)]
        inputs, weights = {}, {}
        for name, operand in zip(names, self._operands, strict=True):
            if isinstance(operand, Drawn):
                (weights if operand.fixed else inputs)[name] = operand.draw(random)
            elif name:
                array = np.asarray(operand)
                weights[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        graph = helper.make_graph(
            [helper.make_node(self._op, names, self._outputs, **self._attributes)],
            "case",
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
                for n, a in inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in self._outputs],
            [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
        )
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
        return onnx.shape_inference.infer_shapes(model), inputs


def window(size: int, stride: int = 1, pad: int = 0, dilation: int = 1, rank: int = 2) -> dict[str, list[int]]:
    sides = {"kernel_shape": size, "strides": stride, "dilations": dilation}
    return {name: [value] * rank for name, value in sides.items()} | {"pads": [pad] * 2 * rank}


def pools() -> Iterator[Case]:
    image = x(1, 64, 112, 112)
    for op in ("MaxPool", "AveragePool"):
        yield Case(op, "2x2 stride 2", x(4, 64, 112, 112), **window(2, 2))
        yield Case(op, "3x3 stride 2", image, **window(3, 2, 1))
        yield Case(op, "3x3 ceil_mode", image, **window(3, 2), ceil_mode=1)
        yield Case(op, "3x3 dilated", x(1, 64, 56, 56), **window(3, 1, 2, 2))
        yield Case(op, "13x13 stride 1", x(1, 256, 20, 20), **window(13, 1, 6))
        yield Case(op, "1-D", x(4, 128, 2000), **window(4, 2, 1, rank=1))
        yield Case(op, "3-D", x(1, 32, 16, 56, 56), **window(3, 2, 1, rank=3))
        yield Case(op, "far past the input", x(32, 512, 7, 7), **window(1000, 1000), ceil_mode=1)
    yield Case("MaxPool", "with indices", image, **window(2, 2), outputs=2)
    yield Case("LpPool", "3x3", x(1, 32, 56, 56), **window(3, 2, 1))
    yield Case("GlobalAveragePool", "", x(16, 2048, 7, 7))
    yield Case("GlobalMaxPool", "", x(4, 256, 56, 56))


def resizes() -> Iterator[Case]:
    def to(label: str, source: Drawn, *sizes: int, **attributes: Any) -> Case:
        return Case("Resize", label, source, None, None, [*source.shape[:2], *sizes], **attributes)

    small, large = x(1, 64, 56, 56), x(1, 3, 1080, 1920)
    yield to("nearest x2", small, 112, 112, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    yield to("nearest x1.7", small, 95, 95)
    yield to("nearest down", large, 540, 700)
    yield to("linear x2", small, 112, 112, mode="linear")
    yield to("linear x8", x(1, 19, 32, 32), 256, 256, mode="linear")
    yield to("linear align_corners", small, 112, 112, mode="linear", coordinate_transformation_mode="align_corners")
    yield to("linear down", large, 384, 640, mode="linear")
    yield to("linear antialias", large, 224, 224, mode="linear", antialias=1)
    yield to("linear 1-D", x(1, 128, 1000), 4000, mode="linear")
    yield to("linear 3-D", x(1, 8, 16, 32, 32), 32, 64, 64, mode="linear")
    yield to("cubic", x(1, 16, 56, 56), 100, 100, mode="cubic")
    yield to("cubic antialias", x(1, 3, 512, 512), 224, 224, mode="cubic", antialias=1)
    yield Case("Resize", "linear channels last", x(1, 56, 56, 64), None, [1.0, 2.0, 2.0, 1.0], mode="linear")
    yield Case("GridSample", "", x(1, 32, 64, 64), x(1, 64, 64, 2))
    yield Case("DepthToSpace", "", x(1, 64, 128, 128), blocksize=2, mode="CRD")


def convolutions() -> Iterator[Case]:
    def conv(label: str, source: Drawn, features: int, sweeps: dict[str, list[int]], group: int = 1) -> Case:
        kernel = w(features, source.shape[1] // group, *sweeps["kernel_shape"])
        return Case("Conv", label, source, kernel, w(features), group=group, **sweeps)

    image = x(1, 64, 56, 56)
    yield conv("1x1", image, 256, window(1))
    yield conv("3x3", image, 64, window(3, 1, 1))
    yield conv("3x3 stride 2", image, 128, window(3, 2, 1))
    yield conv("3x3 to 3 channels", x(1, 32, 128, 128), 3, window(3, 1, 1))
    yield conv("7x7 from 3 channels", x(1, 3, 224, 224), 64, window(7, 2, 3))
    yield conv("dilated", image, 64, window(3, 1, 6, 6))
    yield conv("dilated past the input", x(1, 256, 16, 16), 256, window(3, 1, 18, 18))
    yield conv("2 groups", image, 64, window(3, 1, 1), 2)
    yield conv("32 groups", x(1, 128, 56, 56), 128, window(3, 1, 1), 32)
    yield conv("depthwise 3x3", x(1, 144, 56, 56), 144, window(3, 1, 1), 144)
    yield conv("depthwise 31x31", x(1, 64, 28, 28), 64, window(31, 1, 15), 64)
    yield conv("depthwise, 2 per channel", image, 128, window(3, 1, 1), 64)
    yield conv("1-D", x(1, 128, 1000), 128, window(5, 1, 2, rank=1))
    yield conv("1-D dilated", x(1, 64, 4000), 64, window(3, 1, 64, 64, rank=1))
    yield conv("1-D depthwise", x(1, 256, 1000), 256, window(31, 1, 15, rank=1), 256)
    yield conv("3-D", x(1, 16, 16, 28, 28), 16, window(3, 1, 1, rank=3))


def transposed_convolutions() -> Iterator[Case]:
    def conv(label: str, source: Drawn, features: int, sweeps: dict[str, list[int]], group: int = 1) -> Case:
        kernel = w(source.shape[1], features // group, *sweeps["kernel_shape"])
        return Case("ConvTranspose", label, source, kernel, w(features), group=group, **sweeps)

    image = x(1, 128, 28, 28)
    yield conv("2x2 stride 2", image, 64, window(2, 2))
    yield conv("4x4 stride 2", image, 64, window(4, 2, 1))
    yield conv("3x3 stride 2", image, 64, window(3, 2, 1) | {"output_padding": [1, 1]})
    yield conv("3x3 stride 1", image, 64, window(3, 1, 1))
    yield conv("dilated by 2", image, 64, window(3, 2, 2, 2))
    yield conv("dilated by 3", image, 64, window(3, 2, 1, 3))
    yield conv("4 groups", image, 128, window(4, 2, 1), 4)
    yield conv("32 groups", image, 128, window(3, 2, 1), 32)
    yield conv("depthwise 4x4", image, 128, window(4, 2, 1), 128)
    yield conv("depthwise 16x16 stride 8", x(1, 21, 28, 28), 21, window(16, 8, 4), 21)
    yield conv("1-D stride 8", x(1, 256, 100), 128, window(16, 8, 4, rank=1))
    yield conv("1-D to 1 channel", x(1, 514, 200), 1, window(512, 128, rank=1))
    yield conv("1-D depthwise", x(1, 128, 1000), 128, window(12, 2, 5, rank=1), 128)
    yield conv("3-D", x(1, 32, 8, 16, 16), 16, window(4, 2, 1, rank=3))


def lookups() -> Iterator[Case]:
    matrix = x(1024, 1024)
    yield Case("Gather", "embedding", w(30_000, 384), places(30_000, 8, 512))
    yield Case("Gather", "middle axis", x(16, 1000, 64), places(1000, 2000), axis=1)
    yield Case("Gather", "last axis", matrix, places(1024, 512), axis=1)
    yield Case("Gather", "single elements", x(100_000), places(100_000, 300_000))
    yield Case("GatherElements", "last axis", matrix, places(1024, 1024, 512), axis=1)
    yield Case("GatherElements", "first axis", matrix, places(1024, 512, 1024), axis=0)
    yield Case("GatherND", "rows", x(128, 128, 64), places(128, 20_000, 2))
    yield Case("GatherND", "batched", x(16, 1000, 64), places(1000, 16, 1000, 1), batch_dims=1)
    yield Case("GatherND", "single elements", matrix, places(1024, 100_000, 2))
    yield Case("ScatterElements", "last axis", matrix, places(1024, 1024, 128, distinct=True), x(1024, 128), axis=1)
    yield Case("ScatterElements", "add", x(2000, 64), places(2000, 5000, 64), x(5000, 64), reduction="add")
    yield Case("ScatterND", "rows", x(8000, 256), np.arange(0, 8000, 4).reshape(-1, 1), x(2000, 256))
    yield Case("ScatterND", "add rows", x(2000, 64), places(2000, 20_000, 1), x(20_000, 64), reduction="add")
    yield Case("ScatterND", "max of elements", matrix, places(1024, 50_000, 2), x(50_000), reduction="max")
    yield Case("OneHot", "", places(1000, 1024), 1000, [0.0, 1.0])


def reductions() -> Iterator[Case]:
    block = x(32, 256, 256)
    for op in ("ReduceSum", "ReduceMean", "ReduceMax"):
        for label, axes in (("last axis", [2]), ("middle axis", [1]), ("first axis", [0]), ("outer axes", [0, 2])):
            yield Case(op, label, block, axes)
    yield Case("ReduceSum", "3 long", x(500_000, 3), [1])
    yield Case("ReduceMin", "all axes", block)
    for op in ("ReduceL2", "ReduceProd", "ReduceLogSumExp"):
        yield Case(op, "last axis", x(2048, 256), [1])


def orderings() -> Iterator[Case]:
    yield Case("ArgMax", "vocabulary", x(16, 50_000), axis=1)
    yield Case("ArgMax", "channels", x(1, 21, 256, 256), axis=1)
    yield Case("ArgMax", "short rows", x(50_000, 10), axis=1)
    yield Case("ArgMin", "last index", x(1024, 1024), axis=1, select_last_index=1)
    yield Case("TopK", "1 of 1000", x(1024, 1000), [1], outputs=2)
    yield Case("TopK", "2 of 8", x(20_000, 8), [2], outputs=2)
    yield Case("TopK", "50 of 50,000", x(8, 50_000), [50], outputs=2)
    yield Case("TopK", "300 of 24,000", x(1, 24_000), [300], outputs=2)
    yield Case("TopK", "smallest 20 of 1024", x(256, 1024), [20], largest=0, outputs=2)
    yield Case("TopK", "middle axis", x(8, 500, 64), [5], axis=1, outputs=2)
    yield Case("TopK", "all", x(32, 1000), [1000], outputs=2)
    yield Case("TopK", "of integers", places(10**6, 64, 4096), [10], outputs=2)
    yield Case("CumSum", "last axis", x(256, 2048), 1)
    yield Case("CumSum", "first axis", x(2048, 256), 0)
    yield Case("CumSum", "one long row", x(500_000), 0)
    yield Case("CumSum", "reverse, exclusive", x(16, 256, 128), 1, reverse=1, exclusive=1)
    yield Case("CumSum", "of integers", places(2, 64, 4096), 1)


def norms() -> Iterator[Case]:
    image = x(1, 64, 112, 112)
    yield Case("Softmax", "last axis", x(12, 256, 256))
    yield Case("Softmax", "channels", x(1, 21, 128, 128), axis=1)
    yield Case("Softmax", "first axis", x(512, 1024), axis=0)
    yield Case("Softmax", "2 long", x(100_000, 2))
    yield Case("LogSoftmax", "vocabulary", x(16, 50_000))
    yield Case("LayerNormalization", "", x(1024, 768), w(768), w(768))
    yield Case("LayerNormalization", "3 axes", x(8, 32, 56, 56), w(32, 56, 56), axis=1)
    yield Case("InstanceNormalization", "", image, w(64), w(64))
    yield Case("BatchNormalization", "", x(4, 64, 112, 112), w(64), w(64), w(64), np.linspace(0.5, 2, 64))
    yield Case("LpNormalization", "", x(2048, 384))
    yield Case("LRN", "", x(1, 96, 27, 27), size=5)


def moves() -> Iterator[Case]:
    image = x(2, 64, 112, 112)
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield Case("Pad", mode, image, [0, 0, 3, 3, 0, 0, 3, 3], mode=mode)
    yield Case("Transpose", "matrix", x(1024, 1024), perm=[1, 0])
    yield Case("Transpose", "to channels last", image, perm=[0, 2, 3, 1])
    yield Case("Transpose", "from 3 channels last", x(1, 720, 1280, 3), perm=[0, 3, 1, 2])
    yield Case("Transpose", "heads", x(8, 256, 12, 64), perm=[0, 2, 1, 3])
    yield Case("Transpose", "reversed", x(32, 32, 32, 32), perm=[3, 2, 1, 0])
    yield Case("Concat", "channels", image, image, axis=1)
    yield Case("Concat", "last axis", x(100_000, 4), x(100_000, 3), axis=1)
    yield Case("Slice", "every other", image, [0, 0], [112, 112], [2, 3], [2, 2])
    yield Case("Tile", "", x(64, 56, 56), [2, 2, 2])


def recurrences() -> Iterator[Case]:
    def layer(op: str, label: str, steps: int, batch: int, units: int, *more: Any, **attributes: Any) -> Case:
        sides = 2 if attributes.get("direction") == "bidirectional" else 1
        rows = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * units
        weights = w(sides, rows, units), w(sides, rows, units), w(sides, 2 * rows)
        return Case(op, label, x(steps, batch, units), *weights, *more, hidden_size=units, **attributes)

    for op in ("RNN", "GRU", "LSTM"):
        yield layer(op, "128 units", 200, 1, 128)
        yield layer(op, "32 units", 1000, 1, 32)
        yield layer(op, "batch 16", 30, 16, 128)
    yield layer("GRU", "linear_before_reset", 100, 1, 256, linear_before_reset=1)
    yield layer("LSTM", "bidirectional", 50, 4, 128, direction="bidirectional")
    yield layer("LSTM", "with lengths", 50, 4, 128, np.array([50, 41, 30, 12], np.int32), direction="bidirectional")


KINDS = (
    pools,
    resizes,
    convolutions,
    transposed_convolutions,
    lookups,
    reductions,
    orderings,
    norms,
    moves,
    recurrences,
)


def measure(case: Case, runs: int, skip_rules: Sequence[str]) -> float:
    """Print the case's row, and return Eaves's time over ONNX Runtime's."""
    model, inputs = case.build()
    # XLA first copies an input that is not aligned, which would hide the time of an op that only moves data.
    inputs = {name: np.asarray(to_device(array)) for name, array in inputs.items()}
    result = eaves.optimize(model, sample_inputs=inputs, compare=False, skip_rules=skip_rules)
    contenders = {"runtime": Session(model.SerializeToString(), optimized=True), "eaves": result.compile()}
    timings = time_alternately({name: partial(run, inputs) for name, run in contenders.items()}, runs)
    runtime, ours = (timing.median for timing in timings.values())
    status = result.report.verification.status
    marks = {"CLIFF": ours > CLIFF * runtime, "FALLBACK": result.report.fallback, status.upper(): status != "passed"}
    marked = ", ".join(mark for mark, holds in marks.items() if holds)
    row([case.name, f"{1e3 * runtime:.2f}", f"{1e3 * ours:.2f}", f"{ours / runtime:.2f}", marked])
    return ours / runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--skip-rules", nargs="+", default=[], metavar="NAME")
    arguments = parser.parse_args()
    words = [word.lower() for word in arguments.words] or [""]
    cases = [case for kind in KINDS for case in kind() if any(word in case.name.lower() for word in words)]
    if not cases:
        parser.error("no case's name contains any of these words")
    header("Case", "ONNX Runtime, ms", "Eaves, ms", "Times as long", "")
    cliffs = sum(measure(case, arguments.runs, arguments.skip_rules) > CLIFF for case in cases)
    print(f"\n{cliffs} of {len(cases)} cases take over {CLIFF} times as long.")
    raise SystemExit(cliffs > 0)


if __name__ == "__main__":
    main()

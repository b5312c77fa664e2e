"""Testing a replacement against its pattern, at the types and the constants of a match."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from eaves.patterns.steps import PatternError
from eaves.verify.compare import SCALE_FLOOR
from eaves.verify.precision import QUANTIZED_TOLERANCE, TOLERANCES
from tensor_ir.binding import bind, bind_graph, symbols_in
from tensor_ir.dims import static, symbol_name
from tensor_ir.errors import TypeRuleError
from tensor_ir.evaluate import run
from tensor_ir.graph import Graph
from tensor_ir.types import BOOL, Array, DType, TensorType, is_float

Candidate: TypeAlias = Callable[[Mapping[str, int], Sequence[Array]], Sequence[Any]]
"""Takes the sizes of the symbols and the inputs."""

_SPREADS = (1.0, 0.0, 1e-3, 300.0)
"""Of the inputs in each round. 0 stands for a few small integers, which bring zeros and equal elements."""
_SAMPLES_OF_FEW = 64
"""Tiny inputs are drawn again until about this many elements have been seen."""
_NOISE_MARGIN = 8
_SIZES = (lambda place: 3 + 2 * place, lambda place: 2, lambda place: 1, lambda place: 8, lambda place: 64)


class UnsoundPatternError(PatternError):
    """A replacement or an implementation does not compute what its pattern does."""

    counterexample: dict[str, Array]
    """A value for each parameter."""


def check(pattern: Graph, candidate: Candidate, role: str, constants: Mapping[str, Array], brief: bool) -> bool:
    """Refuse a candidate that differs beyond the tolerance, and say whether it agreed in every bit.

    `brief` is for a match that differs from a checked one only in its constants.
    """
    generator, identical = np.random.default_rng(0), True
    for sizes, graph in _at_sizes(pattern):
        floors: dict[int, float] = {}
        for spread, inputs in _rounds(graph, constants, brief, generator):
            expected, actual = run(graph, list(inputs.values())), candidate(sizes, list(inputs.values()))
            for index, (want, got) in enumerate(zip(expected, map(np.asarray, actual), strict=True)):
                # Errors on tiny inputs are measured against the results on ordinary ones, which come first.
                floor = floors.setdefault(index, max(_largest(_wide(want)), SCALE_FLOOR))
                if np.array_equal(want, got, equal_nan=want.dtype.kind == "f"):
                    continue
                identical = False
                wrong = _wrong(want, got, spread, floor, 0)
                if wrong.any() and is_float(want.dtype):
                    nudged = run(graph, [_nudged(x, generator) for x in inputs.values()])[index]
                    with np.errstate(invalid="ignore"):
                        noise = _NOISE_MARGIN * _largest(_wide(nudged) - _wide(want))
                    wrong = _wrong(want, got, spread, floor, noise)
                if wrong.any():
                    raise _refusal(role, inputs, f"result {index}" if len(expected) > 1 else "result", want, got, wrong)
    return identical


def _rounds(
    graph: Graph, constants: Mapping[str, Array], brief: bool, generator: np.random.Generator
) -> Iterator[tuple[float, dict[str, Array]]]:
    types = {name: node.tensor for name, node in zip(graph.input_types, graph.inputs, strict=True)}
    most = max((type_.size for name, type_ in types.items() if name not in constants), default=1)
    repeats = math.ceil(_SAMPLES_OF_FEW / max(1, most))
    for spread in _SPREADS[: 1 if brief and repeats == 1 else None] * repeats:
        yield spread, {x: constants[x] if x in constants else _drawn(types[x], spread, generator) for x in types}


def _at_sizes(pattern: Graph) -> Iterator[tuple[dict[str, int], Graph]]:
    """At two choices of its dynamic dims. They may depend on each other, so that not every choice runs."""
    names = sorted(symbols_in(tuple(node.type for node in pattern.nodes)))
    left = 2 if names else 1
    for size in _SIZES:
        sizes = {name: size(place) for place, name in enumerate(names)}
        try:
            graph = bind_graph(pattern, _agreeing(pattern, sizes))
            if any(dim < 0 for node in graph.nodes for dim in static(node.shape)):
                continue
        except TypeRuleError:
            continue
        yield sizes, graph
        if not (left := left - 1):
            return
    if left == 2:
        raise PatternError("it cannot be checked at any small size of the model's dynamic dims: pass input_shapes")


def _agreeing(pattern: Graph, sizes: dict[str, int]) -> dict[str, int]:
    """Changes the sizes so that a dim which is broadcast to another, as a mask's length is, equals it."""
    for node in pattern.nodes:
        if node.op.kind == "broadcast":
            for own, wanted in zip(node.inputs[0].shape, node.shape, strict=True):
                if (name := symbol_name(own)) and own != wanted:
                    (sizes[name],) = static([bind(wanted, {**sizes, name: 1})])
    return sizes


def _drawn(type_: TensorType, spread: float, generator: np.random.Generator) -> Array:
    shape, dtype = static(type_.shape), type_.dtype
    if dtype == BOOL:
        return np.asarray(generator.random(shape) < 0.5)
    if is_float(dtype) and spread:
        spread = min(spread, 10) if dtype.itemsize < 4 else spread
        return np.asarray(generator.standard_normal(shape, np.float32) * spread).astype(dtype)
    reach = 2 if not spread else 8 if spread <= 1 else 1000
    return np.asarray(generator.integers(0 if dtype.kind == "u" else -reach, reach + 1, shape)).astype(dtype)


def _wide(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _largest(x: Array) -> float:
    return float(np.abs(x).max(initial=0, where=np.isfinite(x)))


def _nudged(x: Array, generator: np.random.Generator) -> Array:
    """A few units in the last place away, which shows how much the pattern itself magnifies rounding."""
    if not is_float(x.dtype):
        return x
    step = 2 * float(ml_dtypes.finfo(x.dtype).eps)  # type: ignore[no-untyped-call]
    return np.asarray(x * (1 + step * generator.integers(-1, 2, x.shape, np.int8))).astype(x.dtype)


def _wrong(want: Array, got: Array, spread: float, floor: float, noise: float) -> Array:
    if not is_float(want.dtype):
        return np.asarray(want != got)
    allowed = _tolerance(want.dtype) * max(_largest(want := _wide(want)), floor) + noise
    got = _wide(got)
    with np.errstate(all="ignore"):
        agree = (want == got) | (np.isnan(want) & np.isnan(got)) | (np.abs(want - got) <= allowed)
    # On large inputs the pattern may overflow where the replacement does not.
    return np.asarray(~agree & (np.isfinite(want) | (spread <= 1)))


def _tolerance(dtype: DType) -> float:
    return TOLERANCES.get(dtype, QUANTIZED_TOLERANCE)


def _refusal(role: str, inputs: dict[str, Array], result: str, want: Array, got: Array, wrong: Array) -> PatternError:
    at = tuple(map(int, np.argwhere(wrong)[0]))
    shown = ", ".join(_shown(name, x, at if x.shape == want.shape else None) for name, x in inputs.items())
    error = UnsoundPatternError(
        f"it is unsound. With {shown}, its {result} at {list(at)} is {want[at]!s}, but its {role} gives {got[at]!s}. "
        f"Mend the {role}, or add a guard that keeps it from this match"
    )
    error.counterexample = inputs
    return error


def _shown(name: str, x: Array, at: tuple[int, ...] | None) -> str:
    if at and x.size > 6:
        return f"{name}{list(at)} = {x[at]!s}"
    first = ", ".join(map(str, x.flat[:6])) + ", ..." * (x.size > 6)
    return f"{name} = {first}" if not x.ndim else f"{name} = {TensorType(x.dtype, x.shape)} [{first}]"

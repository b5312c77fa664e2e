"""Seeded random ONNX models, with inputs to run them on."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from tests.fuzz import arithmetic, contractions, exports, idioms, movement
from tests.fuzz.draft import BOOL, FLOAT16, FLOAT32, FLOAT64, SIZES, SYMBOLS, Draft

FAMILIES = movement.STEPS | arithmetic.STEPS | contractions.STEPS | idioms.STEPS | exports.STEPS
OPSETS = (7, 9, 10, 11, 12, 13, 13, 14, 15, 17, 17, 18, 18, 19, 20, 21, 23)
LARGEST_OPERAND = 2000
PACK = 10
"""This many seeds in a row share an opset and no name, so that their graphs can stand side by side in one model."""


@dataclass(frozen=True)
class Case:
    seed: int
    model: onnx.ModelProto
    dtype: np.dtype
    """The float type that the model computes in."""
    feeds: list[dict[str, np.ndarray]]
    """One set of inputs for each choice of the symbolic dims, ordinary sizes first."""
    is_delicate: bool


def random_case(seed, always_symbolic=False):
    rng, shared = random.Random(f"case {seed}"), random.Random(f"pack {seed // PACK}")
    opset, symbolic = shared.choice(OPSETS), shared.random() < 0.3 or always_symbolic
    dtype = rng.choices([FLOAT32, FLOAT64, FLOAT16], [14, 1, 1])[0] if opset >= 13 else FLOAT32
    d = Draft(seed, opset, dtype, symbolic)
    # A few families a graph, so that ops which one rule relates often meet.
    families = rng.sample(list(FAMILIES), rng.randint(2, 4)) + rng.sample(["transposes", "reshapes", "scales"], 1)
    families += ["sizes"] * (symbolic and d.chance(0.3))
    if "images" in families:
        shape = [d.dim(), d.pick(*SIZES), *(d.pick(d.dim(), 5, 6, 7) for _ in range(d.pick(1, 2, 2, 2, 2, 3)))]
    else:
        shape = [d.dim() for _ in range(d.pick(1, 2, 2, 3, 3, 3, 4, 4))]
    d.pool.append(d.input(shape))
    length = rng.randint(3, 14)
    for _ in range(100):
        if len(d.nodes) >= length:
            break
        x = d.pool[-1] if d.chance(0.8) else d.pick(*d.pool)
        result = x.size <= LARGEST_OPERAND and d.pick(*FAMILIES[d.pick(*families)])(d, x)
        if result:
            d.pool.append(result)
    return Case(seed, _model(d), dtype, [_feed(d, sizes) for sizes in _sizes(d)], "constants" in families)


def _model(d):
    read = {name for node in d.nodes for name in node.input}
    outputs = [v for v in d.pool if v.name not in read or d.chance(0.1)] + d.terminals

    def declare(value):
        symbols = {symbol: f"{symbol}_{d.seed}" for symbol in SYMBOLS}
        dims = [dim if isinstance(dim, int) else symbols.get(dim) for dim in value.shape]
        return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(value.dtype), dims)

    outputs = list(map(declare, dict.fromkeys(outputs or d.pool[-1:])))
    graph = helper.make_graph(d.nodes, "random", list(map(declare, d.inputs)), outputs, d.initializers)
    opsets = [helper.make_opsetid("", d.opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=max(4, helper.find_min_ir_version_for(opsets)))


def _sizes(d):
    used = [symbol for symbol in SYMBOLS if any(symbol in value.shape for value in d.inputs)]
    ordinary = {symbol: d.pick(2, 3, 4, 5, 7) for symbol in used}
    if not used:
        return [ordinary]
    may_be_empty = [symbol for symbol in used if symbol not in d.never_empty]
    edges = [{d.pick(*used): 1}, *([{d.pick(*may_be_empty): 0}] if may_be_empty else [])]
    return [ordinary, *(ordinary | edge for edge in edges)]


def _feed(d, sizes):
    feed = {}
    for value in d.inputs:
        shape = [sizes.get(dim, dim) for dim in value.shape]
        if value.dtype == BOOL:
            numbers = d.numbers.random(shape) < 0.6
        else:
            numbers = d.numbers.normal(size=shape) if value.is_float else d.numbers.integers(-9, 10, shape)
        feed[value.name] = np.asarray(numbers, value.dtype)
    return feed

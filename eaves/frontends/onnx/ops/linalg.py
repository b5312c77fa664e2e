"""Matmuls, Einsum and the determinant."""

import re
from collections.abc import Hashable
from typing import TypeAlias

from eaves.frontends.onnx.ops.common import iota, require_rank, select, widen
from eaves.frontends.onnx.ops.loops import Loop, pick
from eaves.frontends.onnx.region import Region
from eaves.frontends.onnx.scope import Call, converts
from tensor_ir import build
from tensor_ir.dims import Dim
from tensor_ir.graph import Node
from tensor_ir.ops.base import require
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.indexing import GatherElements
from tensor_ir.ops.reduction import ArgReduce
from tensor_ir.types import FLOAT64, is_float

_Term: TypeAlias = tuple[Node, list[Hashable]]
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

converts("MatMul")(lambda call: build.matmul(*call.operands))


def _scaled(x: Node, factor: float) -> Node:
    if factor == 1:
        return x
    return build.convert(build.mul(x if is_float(x.dtype) else build.convert(x, FLOAT64), factor), x.dtype)


@converts("Gemm")
def _gemm(call: Call) -> Node:
    a, b, bias = call[0], call[1], call.optional(2)
    require_rank(b, 2)
    require(a.rank == 2 or (a.rank and call.opset >= 29), "{} is not a matrix", a.type)
    rows: list[Hashable] = list(range(a.rank - 1))
    left = [*rows[:-1], "k", *rows[-1:]] if call.attr("transA") else [*rows, "k"]
    dot = Dot.of(left, "jk" if call.attr("transB") else "kj", [*rows, "j"])
    result = _scaled(build.apply(dot, a, b), call.attr("alpha"))
    if bias is None or call.attr("beta") == 0:
        return result
    return build.add(result, build.broadcast(_scaled(bias, call.attr("beta")), result.shape))


def _labels(subscripts: str, rank: int) -> list[Hashable]:
    """The axes under an ellipsis get negative numbers, so that they line up from the right."""
    match = _SUBSCRIPTS.fullmatch(subscripts)
    require(match, "{!r} is not a list of subscripts", subscripts)
    assert match is not None
    before, ellipsis, after = match.groups()
    return [*before, *(range(len(before) + len(after) - rank, 0) if ellipsis else ()), *after]


def _sum_out(x: Node, labels: list[Hashable], axes: list[int]) -> _Term:
    kept = [label for axis, label in enumerate(labels) if axis not in axes]
    return build.squeeze(build.reduce("sum", x, axes), axes), kept


def _take_diagonals(x: Node, labels: list[Hashable]) -> _Term:
    repeats = [axis for axis, label in enumerate(labels) if labels.index(label) != axis]
    for axis in repeats:
        places = (iota(x.shape[each], each, x.rank) for each in (labels.index(labels[axis]), axis))
        x = select(build.call("eq", *places), x, 0)
    return _sum_out(x, labels, repeats)


def _keep_only(term: _Term, needed: set[Hashable]) -> _Term:
    x, labels = term
    return _sum_out(x, labels, [axis for axis, label in enumerate(labels) if label not in needed])


def _broadcast_terms(terms: list[_Term]) -> list[_Term]:
    sizes: dict[Hashable, Dim] = {}
    for x, labels in terms:
        for label, dim in zip(labels, x.shape, strict=True):
            (sizes[label],) = build.broadcast_shapes((sizes.get(label, 1),), (dim,))
    return [(build.broadcast(x, [sizes[label] for label in labels]), labels) for x, labels in terms]


def einsum(equation: str, *operands: Node) -> Node:
    left, arrow, right = equation.replace(" ", "").partition("->")
    require(left.count(",") + 1 == len(operands), "{!r} does not take {} operands", equation, len(operands))
    terms = [(x, _labels(subscripts, x.rank)) for x, subscripts in zip(operands, left.split(","), strict=True)]
    require(all(x.rank == len(labels) for x, labels in terms), "{!r} does not fit its operands' ranks", equation)
    present = {label for _, labels in terms for label in labels}
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    result = _labels(right, sum(isinstance(label, int) for label in present) + sum(map(str.isalpha, right)))
    require(len(set(result)) == len(result) and present.issuperset(result), "{!r} has a bad result", equation)
    total, *rest = _broadcast_terms([_take_diagonals(*term) for term in terms])
    while rest:
        term = rest.pop(0)
        later = {*result, *(label for _, labels in rest for label in labels)}
        a, a_labels = _keep_only(total, later.union(term[1]))
        b, b_labels = _keep_only(term, later.union(a_labels))
        kept = [label for label in dict.fromkeys([*a_labels, *b_labels]) if label in later] if rest else result
        total = build.apply(Dot.of(a_labels, b_labels, kept), a, b), kept
    x, labels = _keep_only(total, set(result))
    return build.transpose(x, map(labels.index, result))


converts("Einsum")(lambda call: einsum(call.attr("equation"), *call.operands))


@converts("Det")
def _determinant(call: Call) -> Node:
    """Gaussian elimination with row pivoting, a column each iteration."""
    x = widen(call[0])
    require(x.rank >= 2, "{} is not a matrix", x.type)
    down, across, size = x.rank - 2, x.rank - 1, x.shape[-1]
    x = build.broadcast(x, (*x.shape[:-2], size, size))

    def eliminate(region: Region, iteration: Node, state: list[Node]) -> list[Node]:
        matrix, total = state
        rows, here = region.capture(iota(size, down, x.rank)), build.reshape(iteration, (1,))
        candidates = select(build.call("ge", rows, iteration), build.call("abs", pick(matrix, across, here)), -1)
        best = build.apply(ArgReduce("max", down), candidates)
        order = select(build.call("eq", rows, iteration), best, select(build.call("eq", rows, best), iteration, rows))
        matrix = build.apply(GatherElements(down), matrix, build.broadcast(order, x.shape))
        row = pick(matrix, down, here)
        pivot = pick(row, across, here)
        factors = build.div(pick(matrix, across, here), select(build.call("eq", pivot, 0), 1, pivot))
        signed = select(build.call("eq", best, iteration), pivot, build.call("neg", pivot))
        return [build.sub(matrix, build.mul(factors, row)), build.mul(total, signed)]

    _, total = Loop([x, build.full((*x.shape[:-2], 1, 1), 1, x.dtype)], eliminate).run_for(size)
    return build.convert(build.reshape(total, x.shape[:-2]), call[0].dtype)

"""Sizes to try for a graph's symbols, most telling first."""

from collections.abc import Iterator, Mapping

from tensor_ir.binding import bind
from tensor_ir.dims import Dim, SymbolicDim, at_most, substitute, symbol_name, symbols
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.dot import Dot
from tensor_ir.ops.movement import Broadcast, Concat, Reshape
from tensor_ir.ops.window import Conv, Pool
from tensor_ir.types import TensorType

_MAX_CHOSEN_ELEMENTS = 1 << 24
"""The most elements that inputs may have together, where their sizes are chosen here."""

_USUAL_LENGTHS = (224, 256, 384, 512, 640, 3000, 16000)
"""For models that declare a dim dynamic, but accept only the image or audio size that they were trained at."""


def candidate_sizes(graph: Graph, given: Mapping[str, int], round_: int) -> Iterator[dict[str, int]]:
    """Sizes for every symbol of the inputs. Rounds 0 and 1 differ in each symbol, and round 1 has a batch of one."""
    types = [type_ for type_ in graph.input_types.values() if isinstance(type_, TensorType)]
    dynamic = [type_ for type_ in types if any(isinstance(dim, SymbolicDim) for dim in type_.shape)]
    axes = {name: axis for t in dynamic for axis, dim in enumerate(t.shape) for name in sorted(symbols(dim))}
    links = _links(graph, given, set(axes))
    free = {name: axis for name, axis in axes.items() if name not in links}
    windows = any(isinstance(node.op, Conv | Pool) for node in graph.nodes)
    pooled = {dim for node in graph.nodes if isinstance(node.op, Pool) for dim in node.shape if symbols(dim) & {*free}}
    seen = []
    for chosen in _plans(free, round_, windows):
        dims = {name: substitute(links[name], chosen) if name in links else chosen[name] for name in axes}
        sizes = {name: dim for name, dim in dims.items() if isinstance(dim, int) and dim >= 0}
        if len(sizes) < len(axes) or sizes in seen:
            continue
        seen.append(sizes)
        chosen_elements = sum(bind(type_, sizes).size for type_ in dynamic) if free else 0
        pooled_away = any(at_most(substitute(dim, sizes), 0) for dim in pooled)
        if chosen_elements <= _MAX_CHOSEN_ELEMENTS and not pooled_away:
            yield sizes


def _plans(axes: Mapping[str, int], round_: int, windows: bool) -> Iterator[dict[str, int]]:
    distinct = {name: position % 8 for position, name in enumerate(axes)}
    # Dims with different names, or none, must often be equal all the same.
    groupings = (distinct, axes, dict.fromkeys(axes, 1))
    small = [
        {name: (3 + 2 * rank, 2 + 2 * rank if rank else 1)[round_] for name, rank in ranks.items()}
        for ranks in groupings
    ]
    # Strided windows shrink a small map to nothing, and skip connections need sizes that the strides divide.
    large = [
        {name: unit * (1 + round_ + rank % 3) if axes[name] else 2 - round_ for name, rank in ranks.items()}
        for unit in (32, 128)
        for ranks in groupings
    ]
    yield from [*large[:3], *small, *large[3:]] if windows else [*small, *large]
    for batch in (2 - round_, 1):
        for length in (4 + 4 * round_, 1, *_USUAL_LENGTHS):
            yield {name: length if axis else batch for name, axis in axes.items()}
    for length in (32 * (1 + round_), *_USUAL_LENGTHS):
        yield dict.fromkeys(axes, length)


def _links(graph: Graph, given: Mapping[str, Dim], names: set[str]) -> dict[str, Dim]:
    """The symbols whose sizes follow from the others', such as a mask's length from a cache's and a query's."""
    links = dict(given)
    pairs = dict.fromkeys(pair for node in graph.nodes for pair in _must_agree(node) if pair[0] != pair[1])
    for pair in pairs:
        a, b = (substitute(dim, links) for dim in pair)
        for dim, other in ((a, b), (b, a)):
            name = symbol_name(dim)
            if name is not None and name in names and symbols(other) <= names - {name}:
                links = {known: substitute(value, {name: other}) for known, value in links.items()} | {name: other}
                break
    return links


def _must_agree(node: Node) -> list[tuple[Dim, Dim]]:
    op, operands = node.op, node.inputs
    match op:
        case Broadcast():
            stretched = [(a, b) for a, b in zip(operands[0].shape, op.shape, strict=True) if a != 1]
            return [pair for a, b in stretched for pair in _broadcast_sides(b) or [(a, b)]]
        case Concat():
            pairs = (enumerate(zip(x.shape, node.shape, strict=True)) for x in operands)
            return [pair for each in pairs for axis, pair in each if axis != op.axis]
        case Reshape() if operands[0].rank == node.rank:
            changed = [(a, b) for a, b in zip(operands[0].shape, op.shape, strict=True) if a != b]
            return changed if len(changed) == 1 else []
        case Dot():
            left = dict(zip(op.left, operands[0].shape, strict=True))
            return [(left[label], dim) for label, dim in zip(op.right, operands[1].shape, strict=True) if label in left]
        case Conv():
            return [(operands[0].shape[op.layout[1]], operands[1].shape[op.kernel_layout[1]] * op.groups)]
    return []


def _broadcast_sides(dim: Dim) -> list[tuple[Dim, Dim]]:
    atoms = [atom for monomial, _ in dim.terms for atom in monomial] if isinstance(dim, SymbolicDim) else []
    return [(atom.arguments[0], atom.arguments[1]) for atom in atoms if atom.name == "broadcast"]

"""Sizes to try for a graph's symbols, most telling first."""

from collections.abc import Iterator, Mapping

from tensor_ir.binding import bind
from tensor_ir.dims import SymbolicDim, at_most, substitute, symbols
from tensor_ir.graph import Graph
from tensor_ir.ops.window import Conv, Pool
from tensor_ir.sizes.conditions import linked_sizes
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
    links = linked_sizes(graph, set(axes), given)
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

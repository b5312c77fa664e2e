"""A graph as a StableHLO module, polymorphic where its dims are symbolic."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import export
from jax.errors import InconclusiveDimensionOperation

from lowering.compile import argument_types, as_function, lowering_modes, placeholder
from lowering.polymorphic import PolymorphicTracer
from lowering.trace import argument_weights
from tensor_ir.binding import symbols_in
from tensor_ir.errors import UnsupportedModelError
from tensor_ir.graph import Graph
from tensor_ir.types import Array
from tensor_ir.weights import Weight


def self_contained(graph: Graph, values_of: Callable[[Weight], Array], *, as_text: bool) -> bytes:
    """A module with the weights embedded. `main` takes the inputs, then a seed if the graph draws random numbers."""
    exported = export_graph(graph, [values_of(weight) for weight in argument_weights(graph)])
    return exported.mlir_module().encode() if as_text else exported.mlir_module_serialized


def export_graph(graph: Graph, embedded: Sequence[Array] = ()) -> export.Exported:
    """`main` takes what `argument_types` lists, less the weights at its end whose values are `embedded`."""
    sizes, types = _symbolic_sizes(graph), argument_types(graph)
    function = as_function(graph, partial(PolymorphicTracer, sizes=sizes))
    specs = [placeholder(type_, sizes) for type_ in types[: len(types) - len(embedded)]]

    def main(*arguments: Any) -> Sequence[Any]:
        return function(*arguments, *map(jax.numpy.asarray, embedded))

    try:
        with lowering_modes():
            return export.export(jax.jit(main, keep_unused=True), platforms=["cpu"])(*specs)
    except (InconclusiveDimensionOperation, TypeError, ValueError, NotImplementedError) as error:
        if not sizes:
            raise
        raise UnsupportedModelError(
            f"StableHLO cannot keep this model's dims dynamic ({str(error).splitlines()[0][:200]}). "
            "Fix them with --input-shape, or save a .eaves bundle, which compiles for each shape."
        ) from error


def _symbolic_sizes(graph: Graph) -> dict[str, Any]:
    names = sorted(symbols_in(tuple(graph.input_types.values())))
    # JAX parses these names, so each becomes a distinct identifier.
    spelled = [f"d{number}_{re.sub(r'[^0-9A-Za-z]+', '_', name)}" for number, name in enumerate(names)]
    return dict(zip(names, export.symbolic_shape(",".join(spelled)), strict=True)) if names else {}

"""A graph as a StableHLO module, polymorphic where its dims are symbolic."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import export
from jax.errors import InconclusiveDimensionOperation

from lowering.compile import argument_types, as_function, lowering_modes
from lowering.trace import argument_weights
from tensor_ir.binding import symbols_in
from tensor_ir.dims import evaluate_dim
from tensor_ir.errors import UnsupportedModelError
from tensor_ir.graph import Graph
from tensor_ir.types import Array, TensorType
from tensor_ir.weights import Weight


def with_weights_as_arguments(graph: Graph) -> bytes:
    """Portable bytecode, whose `main` takes what `argument_types` lists."""
    sizes = _symbolic_sizes(graph)
    return _exported(as_function(graph, sizes), argument_types(graph), sizes).mlir_module_serialized


def self_contained(graph: Graph, values_of: Callable[[Weight], Array], *, as_text: bool) -> bytes:
    """A module with the weights embedded. `main` takes the inputs, then a seed if the graph draws random numbers."""
    sizes, types = _symbolic_sizes(graph), argument_types(graph)
    function, weights = as_function(graph, sizes), [values_of(weight) for weight in argument_weights(graph)]

    def main(*arguments: Any) -> Sequence[Any]:
        return function(*arguments, *map(jax.numpy.asarray, weights))

    exported = _exported(main, types[: len(types) - len(weights)], sizes)
    return exported.mlir_module().encode() if as_text else exported.mlir_module_serialized


def _symbolic_sizes(graph: Graph) -> dict[str, Any]:
    names = sorted(symbols_in(tuple(graph.input_types.values())))
    # JAX parses these names, so each becomes a distinct identifier.
    spelled = [f"d{number}_{re.sub(r'[^0-9A-Za-z]+', '_', name)}" for number, name in enumerate(names)]
    return dict(zip(names, export.symbolic_shape(",".join(spelled)), strict=True)) if names else {}


def _exported(function: Callable[..., Any], types: Sequence[TensorType], sizes: Mapping[str, Any]) -> export.Exported:
    arguments = [
        jax.ShapeDtypeStruct([evaluate_dim(dim, sizes.__getitem__) for dim in type_.shape], type_.dtype)
        for type_ in types
    ]
    try:
        with lowering_modes():
            return export.export(jax.jit(function, keep_unused=True), platforms=["cpu"])(*arguments)
    except (InconclusiveDimensionOperation, TypeError, ValueError, NotImplementedError) as error:
        if not sizes:
            raise
        # JAX must prove that shapes agree at every size, where the model needs them to only at those it is run with.
        raise UnsupportedModelError(
            f"StableHLO cannot keep this model's dims dynamic: {str(error).splitlines()[0]} "
            "Fix them with --input-shape, or save a .eaves bundle, which compiles for each shape."
        ) from error

"""What XLA is told with each compilation. The options are part of the key of every cached executable."""

from typing import Any

from lowering.devices import Settings
from tensor_ir.dims import is_static
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.attention import Attention
from tensor_ir.types import TensorType

_HEAP_BYTES = 30 << 20
"""XLA allocates its temporaries on every call, and glibc maps fresh pages for any block over 32 MB."""


def xla_options(graph: Graph, settings: Settings) -> dict[str, Any]:
    """They follow from the graph and the settings alone: a bundle may not choose them, as some make XLA write files."""
    options: dict[str, Any] = {}
    # XLA prints a warning for each buffer that is larger than a heap.
    if settings.platform == "cpu" and all(map(_fits_a_heap, graph.all_nodes())):
        options["xla_multiheap_size_constraint_per_heap"] = _HEAP_BYTES
    if settings.threads == 1:  # XLA's own ops know no other limit.
        options |= {"xla_cpu_multi_thread_eigen": False, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return options


def _fits_a_heap(node: Node) -> bool:
    types = [node.type] if node.inputs else []
    if isinstance(node.op, Attention):
        types.append(node.op.score.infer(node.inputs[0].tensor, node.inputs[1].tensor))
    return all(is_static(x.shape) and x.nbytes <= _HEAP_BYTES for x in types if isinstance(x, TensorType))

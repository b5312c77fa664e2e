"""What is in a model file or a bundle, found without optimizing or running it."""

from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from eaves.bundle.archive import open_bundle
from eaves.report import Record
from tensor_ir.ops.control import GetTupleElement, Store
from tensor_ir.ops.leaves import ConstantOp, Parameter

_NOT_COUNTED = (ConstantOp, Parameter, GetTupleElement, Store)


class Description(Record):
    format: Literal["onnx", "eaves", "stablehlo", "torch"]
    inputs: dict[str, str]
    outputs: dict[str, str]
    nodes: int
    """Constants are not counted."""
    ops: dict[str, int]
    weight_bytes: int
    details: dict[str, str]
    """Versions, the producer and the like."""
    report: dict[str, Any] | None = None
    """A bundle's report, as the Eaves that built it wrote it."""


def describe(path: str | PathLike[str]) -> Description:
    path = Path(path)
    if path.suffix.lower() == ".eaves":
        return _bundle(path)
    from eaves.frontends.source import open_source  # Describing a bundle needs no ONNX.

    return open_source(path).describe()


def _bundle(path: Path) -> Description:
    with open_bundle(path) as bundle:
        graph, manifest = bundle.graph(), bundle.manifest
    ops = Counter(node.op.name for node in graph.all_nodes() if not isinstance(node.op, _NOT_COUNTED))
    native = manifest.executable
    return Description(
        format="eaves",
        inputs=manifest.inputs,
        outputs=manifest.outputs,
        nodes=ops.total(),
        ops=dict(ops.most_common()),
        weight_bytes=sum(weight.type.nbytes for weight in {*graph.weights(), *graph.defaults.values()}),
        details={
            "format version": str(manifest.format_version),
            "producer": f"Eaves {manifest.eaves_version}",
            "target": manifest.target,
            "executable": f"JAX {native.get('jax')} on {native.get('platform')}" if native else "none",
        },
        report=manifest.report,
    )

"""What is in a model file or a bundle, found without optimizing or running it."""

from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from eaves.bundle.archive import open_bundle
from eaves.report import Record
from tensor_ir.ops.control import Result, Store
from tensor_ir.ops.leaves import Constant, Parameter

_NOT_COUNTED = (Constant, Parameter, Result, Store)


class Description(Record):
    format: Literal["onnx", "eaves"]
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
    return _bundle(path) if path.suffix.lower() == ".eaves" else _onnx(path)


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


def _onnx(path: Path) -> Description:
    # Describing a bundle needs no ONNX.
    from eaves.formats.onnx.inputs import feedable_inputs
    from eaves.formats.onnx.load import load_onnx
    from eaves.onnx_facts import count_ops, type_text, weight_bytes

    model = load_onnx(path).model
    ops = count_ops(model)
    return Description(
        format="onnx",
        inputs={name: type_text(value) for name, value in feedable_inputs(model).items()},
        outputs={str(value.name): type_text(value) for value in model.graph.outputs},
        nodes=sum(ops.values()),
        ops=ops,
        weight_bytes=weight_bytes(model),
        details={
            "IR version": str(model.ir_version),
            "opsets": ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in model.opset_imports.items()),
            "producer": f"{model.producer_name or ''} {model.producer_version or ''}".strip() or "unknown",
        },
    )

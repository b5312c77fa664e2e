"""What the pipeline and the verifier need of a model, whatever its format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias, Union

import onnx

from eaves.frontends.detect import detect_format, refuse_pytorch
from tensor_ir.errors import InvalidModelError, UnsupportedModelError

if TYPE_CHECKING:
    import jax.export
    import onnx_ir
    import torch.export

    from eaves.description import Description
    from eaves.frontends.onnx.load import OnnxModel
    from eaves.verify.samples import Run
    from tensor_ir.graph import Graph
    from tensor_ir.types import Array

Model: TypeAlias = Union[
    str, PathLike[str], bytes, onnx.ModelProto, "jax.export.Exported", "torch.export.ExportedProgram"
]


class Source(Protocol):
    runtime: str
    """What runs the original, as messages name it."""
    reference: str
    """The original and how it is run, as the report gives it."""
    contender: str
    """The original's key among a benchmark's timings."""

    @property
    def inputs(self) -> Mapping[str, onnx_ir.Value]:
        """The inputs that can be fed, as the model declares them. ONNX's types can say what every format's do."""

    @property
    def ops(self) -> dict[str, int]:
        """Nodes by op, in the format's own terms."""

    def read(self, shapes: Mapping[str, Sequence[int | str]], constants: Mapping[str, Array], portable: bool) -> Graph:
        """The model as a graph. If `portable`, it is one that the ONNX writer can write."""

    def as_onnx(self, graph: Graph) -> OnnxModel:
        """The model whose opset and interface the ONNX writer keeps. `graph` is what `read` gave."""

    def open(self, *, optimized: bool = False, time_limit: float | None = None) -> Run:
        """The untouched original on its own runtime: as a reference, or `optimized`, at its fastest."""

    def data_files(self) -> set[Path]:
        """The other files that the original reads, which no output may replace."""

    def describe(self) -> Description: ...


def open_source(model: Model, *, trust: bool = True) -> Source:
    """Without `trust`, whatever could run its author's code is refused."""
    # Each format is imported on first use, as JAX is slow to import and PyTorch is optional.
    given = Path(model) if isinstance(model, str | PathLike) else model
    if isinstance(given, Path | bytes):
        if not trust:
            refuse_pytorch(given)
        kind: str = detect_format(given)
    else:
        kind = {"ModelProto": "onnx", "Exported": "stablehlo", "ExportedProgram": "torch"}.get(type(given).__name__, "")
    if kind == "stablehlo":
        from eaves.frontends.stablehlo.source import StableHloSource

        return StableHloSource(given, trust=trust)
    if kind == "torch":
        if missing := [name for name in ("torch", "onnxscript") if find_spec(name) is None]:
            raise UnsupportedModelError(
                f"a PyTorch model needs {' and '.join(missing)}: in a clone of Eaves, run pip install '.[torch]'"
            )
        from eaves.frontends.torch.source import TorchSource

        return TorchSource(given)
    if kind == "onnx" and isinstance(given, Path | bytes | onnx.ModelProto):
        from eaves.frontends.onnx.load import load_onnx
        from eaves.frontends.onnx.source import OnnxSource

        return OnnxSource(load_onnx(given))
    raise InvalidModelError(
        f"a model is a path, bytes, an onnx.ModelProto, a jax.export.Exported or a torch.export.ExportedProgram, not "
        f"{type(model).__name__}. For a JAX function use eaves.optimize_function, and for a PyTorch module "
        "torch.export.export"
    )

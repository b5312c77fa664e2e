"""What each target builds from a graph."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeAlias, Union

import onnx_ir

from eaves.frontends import onnx_runtime
from eaves.frontends.onnx.load import OnnxModel
from eaves.frontends.onnx_runtime import Session
from eaves.report import Compilation
from eaves.targets.onnx.write import save_onnx, write_onnx
from eaves.verify.samples import Run
from egraph.search import Outcome

if TYPE_CHECKING:  # Target onnx does without JAX, which is slow to import.
    from eaves.targets.xla.artifact import XlaArtifact


class OnnxArtifact:
    runs_on_reference_runtime = True
    runtime = f"{onnx_runtime.NAME}, optimizations off"
    compilation = Compilation(status="not_compiled")
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __init__(self, outcome: Outcome, source: OnnxModel) -> None:
        self.outcome, self.graph = outcome, outcome.graph
        self.model: onnx_ir.Model = write_onnx(self.graph, source)

    def listings(self) -> dict[str, str]:
        return {"onnx.txt": f"{self.model}\n"}

    def open(self, optimized: bool = False) -> Run:
        """The model as it is saved, so that what is checked is what is handed out."""
        with TemporaryDirectory(prefix="eaves-") as folder:
            path = Path(folder, "model.onnx")
            save_onnx(self.model, path)
            return Session(str(path), optimized=optimized)


Artifact: TypeAlias = Union["XlaArtifact", OnnxArtifact]

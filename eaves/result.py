"""What `optimize` gives."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
import onnx_ir

from eaves.artifacts import Artifact, OnnxArtifact
from eaves.files import refusing_unwritable, replacing
from eaves.options import check_suffix
from eaves.report import Report
from eaves.reporting.html.subject import Subject
from eaves.targets.onnx.write import save_onnx
from tensor_ir.errors import InvalidOptionError
from tensor_ir.limits import refusing_out_of_memory

if TYPE_CHECKING:
    from eaves.targets.xla.artifact import XlaArtifact
    from lowering.runtime.program import Program


class Result:
    """An optimized model, and the report on it."""

    def __init__(self, artifact: Artifact, report: Report, source_data: set[Path], subject: Subject) -> None:
        self._subject = subject
        self.artifact = artifact
        self.report = report
        self.source_data = source_data
        """The external data files of the original."""

    def compile(self) -> "Program":
        """The program that was verified. For a GPU or a TPU that is not attached there is none."""
        if isinstance(self.artifact, OnnxArtifact):
            raise InvalidOptionError("target 'onnx' gives a model, not a program: use save() or to_onnx()")
        return self.artifact.program

    def to_onnx(self) -> onnx.ModelProto:
        """The model in memory, weights included. Over 2 GB it cannot be serialized: use `save`."""
        if not isinstance(self.artifact, OnnxArtifact):
            raise InvalidOptionError(f"target {self.report.target!r} gives no ONNX model: optimize for target 'onnx'")
        model: onnx.ModelProto = onnx_ir.to_proto(self.artifact.model)
        return model

    def report_html(self) -> str:
        """The report as one self-contained page."""
        from eaves.reporting.html.page import render_report

        return render_report(self.report, self._subject)

    def save(self, path: str | PathLike[str]) -> list[Path]:
        """Write the format that the suffix names, whole or not at all. Gives the files written."""
        path = Path(path)
        suffix = check_suffix(path, self.report.target)
        with refusing_unwritable(path), refusing_out_of_memory():
            if isinstance(self.artifact, OnnxArtifact):
                return save_onnx(self.artifact.model, path)
            self._save_program(self.artifact, path, suffix)
        return [path]

    def _save_program(self, artifact: "XlaArtifact", path: Path, suffix: str) -> None:
        # Both import JAX, which target onnx does without.
        from eaves.bundle.write import write_bundle
        from lowering.to_jax.export import self_contained

        with replacing(path) as file:
            if suffix == ".eaves":
                write_bundle(file, artifact, self.report)
            else:
                as_text = suffix == ".mlir"
                file.write(self_contained(artifact.graph, artifact.weight_values, artifact.settings, as_text=as_text))

"""What `optimize` gives."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from eaves.files import refusing_unwritable
from eaves.options import check_suffix
from eaves.report import Report
from eaves.reporting.html.subject import Subject
from eaves.targets.base import Artifact
from tensor_ir.limits import refusing_out_of_memory

if TYPE_CHECKING:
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
        return self.artifact.program

    def to_onnx(self) -> onnx.ModelProto:
        """The model in memory, weights included. Over 2 GB it cannot be serialized: use `save`."""
        return self.artifact.to_onnx()

    def report_html(self) -> str:
        """The report as one self-contained page."""
        from eaves.reporting.html.page import render_report

        return render_report(self.report, self._subject)

    def save(self, path: str | PathLike[str]) -> list[Path]:
        """Write the format that the suffix names, whole or not at all. Gives the files written."""
        path = Path(path)
        check_suffix(path, self.report.target)
        with refusing_unwritable(path), refusing_out_of_memory():
            return self.artifact.save(path, self.report)

"""The files of one job. The server and the worker share nothing else."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ARRAY_OPTIONS = ("sample_inputs", "constants")
"""The options that may come as .npz files."""

BUNDLE = "model.eaves"
ONNX = "model.onnx"
REPORT = "report.json"
STABLEHLO = "model.mlirbc"


@dataclass(frozen=True)
class Order:
    """What a worker is asked to optimize."""

    model: str
    """The name of the file in `JobFolder.upload`."""
    options: dict[str, Any]
    max_unpacked: int


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def record(self) -> Path:
        return self.path / "job.json"

    @property
    def work(self) -> Path:
        """Whatever is needed only while a worker runs."""
        return self.path / "work"

    @property
    def upload(self) -> Path:
        """Holds the model alone, since a model may name the files beside it as its external data."""
        return self.work / "upload"

    @property
    def stage(self) -> Path:
        return self.work / "stage"

    @property
    def problem(self) -> Path:
        return self.work / "problem.json"

    @property
    def artifacts(self) -> Path:
        return self.path / "artifacts"

    def write_order(self, order: Order) -> None:
        (self.work / "order.json").write_text(json.dumps(vars(order)), encoding="utf-8")

    def read_order(self) -> Order:
        return Order(**json.loads((self.work / "order.json").read_bytes()))

    def arrays(self, option: str) -> Path:
        return self.work / f"{option}.npz"

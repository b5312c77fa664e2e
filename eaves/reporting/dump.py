"""The folder of `--dump`. Each file is written as soon as it is known, so that a later failure leaves it there."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from os import PathLike
from pathlib import Path

from eaves.files import refusing_unwritable, replacing
from eaves.reporting.egraph_json import egraph_json
from eaves.reporting.graph_text import graph_text
from eaves.targets.base import Artifact
from egraph.core.rule import Stage
from egraph.trace import StageTrace
from tensor_ir.errors import InvalidOptionError
from tensor_ir.graph import Graph

_OWN_FILE = re.compile(
    r"(read|extracted|diagnosis|onnx)\.txt|egraph\.(region\d+\.)?(algebra|schedule)\.json|stablehlo\.mlir|final\.hlo"
)
_OWN_FOLDER = re.compile(r"failed-\d+")


class Dump:
    def __init__(self, folder: str | PathLike[str], graph: Graph, sources: Iterable[Path]) -> None:
        """Removes what an earlier dump left, and nothing else. `sources` are files that must not be among that."""
        self._folder = Path(folder)
        self._regions = self._failures = 0
        with refusing_unwritable(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._clear({path.resolve() for path in sources})
        self._write("read.txt", graph_text(graph))

    def stage(self, trace: StageTrace) -> None:
        """The observer of a search, which takes up the regions before the model."""
        self._regions = self._regions + (trace.stage is Stage.ALGEBRA) if trace.in_region else 0
        region = f"region{self._regions}." * trace.in_region
        self._write(f"egraph.{region}{str(trace.stage.name).lower()}.json", json.dumps(egraph_json(trace), indent=1))
        if not trace.in_region:
            self._write("extracted.txt", graph_text(trace.choice.graph if trace.kept else trace.graph))

    def result(self, artifact: Artifact) -> None:
        self._write("extracted.txt", graph_text(artifact.graph))
        for name, text in artifact.listings().items():
            self._write(name, text)

    def failure(self, artifact: Artifact, diagnosis: str) -> None:
        """Set aside the files of a result that failed its check, to make room for the next one's."""
        self.result(artifact)
        self._write("diagnosis.txt", f"{diagnosis}\n")
        self._failures += 1
        aside = self._folder / f"failed-{self._failures}"
        with refusing_unwritable(aside):
            aside.mkdir(exist_ok=True)
            for path in _own_files(self._folder):
                if path.name != "read.txt":
                    path.replace(aside / path.name)

    def _clear(self, sources: set[Path]) -> None:
        asides = [path for path in self._folder.iterdir() if _OWN_FOLDER.fullmatch(path.name) and path.is_dir()]
        stale = [path for folder in (self._folder, *asides) for path in _own_files(folder)]
        for path in stale:
            if path.resolve() in sources:
                raise InvalidOptionError(f"the dump would replace {path}, which is being read: choose another folder")
        for path in stale:
            path.unlink()
        for folder in asides:
            with suppress(OSError):  # It holds something of the user's.
                folder.rmdir()

    def _write(self, name: str, text: str) -> None:
        path = self._folder / name
        with refusing_unwritable(path), replacing(path) as file:
            file.write(text.encode())


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _OWN_FILE.fullmatch(path.name)]

"""What a bundle says about itself."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from tensor_ir.limits import MAX_THREADS

FORMAT_VERSION = 3
"""Raised when an older Eaves would misread a new bundle. Every earlier version must still open."""

MANIFEST = "manifest.json"
GRAPH = "graph.json"
STABLEHLO = "stablehlo.mlirbc"
EXECUTABLE = "executable.bin"


class Shard(BaseModel):
    """A safetensors file with the next `count` weights, each under its position in the graph's list."""

    file: str
    count: int


class Manifest(BaseModel):
    format: Literal["eaves"] = "eaves"
    format_version: int = FORMAT_VERSION
    eaves_version: str
    target: str
    platform: Literal["cpu", "gpu", "tpu"] = "cpu"
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"
    donate: tuple[str, ...] = ()
    threads: int | None = Field(None, ge=1, le=MAX_THREADS)
    exact: bool = False
    inputs: dict[str, str]
    outputs: dict[str, str]
    weights: list[Shard]
    executable: dict[str, str] | None
    """The fingerprint of the software and processor that the executable needs, if there is one."""
    report: dict[str, Any]
    """Plain data, so that a bundle outlives changes to the report."""

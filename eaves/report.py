"""What an optimization did. The JSON report is this object, dumped."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from eaves.options import TargetName


class Record(BaseModel):
    """Read by attribute, or by key like its JSON."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self.model_dump(mode="json", include={key})[key]

    def __contains__(self, key: object) -> bool:
        return key in type(self).model_fields

    def keys(self) -> list[str]:
        return list(type(self).model_fields)

    def get(self, key: str, default: Any = None) -> Any:
        return self.model_dump(mode="json", include={key}).get(key, default)


class GraphSummary(Record):
    nodes: int
    """ONNX nodes on target `onnx`, ops of the tensor IR otherwise. Constants are not counted."""
    ops: dict[str, int]
    flops: int
    bytes: int
    """Moved to and from memory in one run."""
    predicted_seconds: float
    """From the cost model: never a measurement."""
    predicted_memory_bytes: int | None = None
    """The weights, and the most values alive at once if nothing is fused: never a measurement."""


class WeightSummary(Record):
    before_bytes: int
    after_bytes: int
    budget_bytes: int
    """The most that `max_growth` allows, with a few kilobytes that are always free."""


class Verification(Record):
    status: Literal["passed", "unchecked", "skipped"]
    max_error: float | None = None
    """The largest error of a float output, as a share of that output's largest value."""
    tolerance: float | None = None
    reference: str | None = None
    """What the result was compared with."""
    ran_on: str | None = None
    """Where the result ran."""
    samples: list[dict[str, list[int]]] = []
    """The shapes of the inputs in each run."""
    reason: str | None = None
    """Why the status is `unchecked`."""


class Compilation(Record):
    status: Literal["compiled", "not_compiled"]
    device_kind: str | None = None
    seconds: float | None = None
    """Measured, for tracing and compiling one set of shapes."""
    memory_bytes: int | None = None
    """What XLA needs for one run: arguments, weights included, results and scratch space, less what is aliased."""
    argument_bytes: int | None = None
    output_bytes: int | None = None
    temporary_bytes: int | None = None
    aliased_bytes: int | None = None
    """Outputs that take the place of donated inputs."""
    device: str | None = None
    """The GPU's or TPU's profile, such as `gpu:h100`."""
    device_memory_bytes: int | None = None
    ahead_of_time: bool = False
    """Whether it was compiled without the device, and so has not run on it."""
    estimated_cycles: int | None = None
    """The TPU compiler's own estimate: never a measurement."""
    reason: str | None = None
    """Why the status is `not_compiled`."""


class PatternUse(Record):
    matches: int
    used: bool
    reason: str | None = None
    """Why it was not used. If it does not match: how far it got, and what differed."""


class Timing(Record):
    """Measured seconds per call."""

    median: float
    low: float
    """The lower quartile."""
    high: float
    """The upper quartile."""
    runs: int


class Measurement(Record):
    """The result and the graph without rules, timed alternately on the device."""

    plain: Timing
    optimized: Timing
    kept_plain: bool
    """Whether the plain graph was the faster, and so is what was handed out."""
    shapes: dict[str, list[int]]
    """Of the inputs that were timed."""


class Report(Record):
    target: TargetName
    inputs: dict[str, str]
    outputs: dict[str, str]
    before: GraphSummary
    after: GraphSummary
    weights: WeightSummary
    rules: dict[str, int]
    """For each rule, the nodes of the result that it built."""
    rule_sources: dict[str, list[str]] = {}
    """For each rule that shaped the result, if only by removing nodes, the model's nodes that it touched."""
    patterns: dict[str, PatternUse] = {}
    """What became of each of the user's patterns."""
    stop_reason: str
    timings: dict[str, float]
    """Measured seconds of each stage."""
    verification: Verification
    fallback: str | None
    """Why rules were dropped, if they were."""
    compilation: Compilation
    profile: str | None = None
    """The name of the device profile behind the predictions."""
    measurement: Measurement | None = None
    """Only at effort `measured`."""
    warnings: list[str]
    notes: list[str]

    def without_timings(self) -> "Report":
        """What the same model and options give every time."""
        compilation = self.compilation.model_copy(update={"seconds": None})
        return self.model_copy(update={"timings": {}, "measurement": None, "compilation": compilation})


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

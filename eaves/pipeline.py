"""Read, search, build, verify."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import Any

from eaves.artifacts import Artifact, OnnxArtifact
from eaves.frontends.onnx_runtime import CannotRunError
from eaves.frontends.source import Model
from eaves.optimizer import Optimizer
from eaves.options import Options
from eaves.report import Measurement, Verification
from eaves.reporting.html.subject import Subject
from eaves.reporting.summary import report_on
from eaves.result import Result
from eaves.stages import Progress
from eaves.targets.xla.estimates import cheaper_plain
from eaves.tuning.contest import contest
from eaves.verify.diagnosis import Diagnosis, Inputs
from eaves.verify.verifier import Rung, Verdict, Verifier
from egraph.core.rule import Rule
from egraph.trace import StageTrace
from tensor_ir.limits import refusing_out_of_memory


def optimize(
    model: Model,
    target: str = "cpu",
    *,
    progress: Progress | None = None,
    trust: bool = True,
    dump: str | PathLike[str] | None = None,
    **options: Any,
) -> Result:
    """A faster model that is checked to compute the same thing. `Options` lists the options.

    `progress` is called with the name of each stage as it starts. Turn `trust` off for a stranger's model:
    a `.pt2` archive, which can hold pickles, and custom calls that JAX does not deem stable are then refused.
    `dump` is a folder to write the graphs and e-graphs of every stage to.
    """
    checked = Options.model_validate({"target": target, **options})
    with refusing_out_of_memory():
        return Job(model, checked, progress, trust=trust, dump=dump).run()


class Job(Optimizer):
    """One model on its way through the pipeline."""

    def run(self, *, fall_back: bool = True) -> Result:
        """Without `fall_back`, which is for tests, a mismatch raises `VerificationError`."""
        measured = self.options.effort == "measured"
        if measured and self.options.target == "cpu":
            self._time_kernels()
        verdict = self._verdict(self.rules, fall_back)
        measurement, notes = self._contest(verdict.artifact) if measured else (None, [])
        if measurement and measurement.kept_plain:
            verdict = replace(self._verdict([], fall_back), fallback=verdict.fallback)
        self._compile_ahead(verdict.artifact)
        plain, compared = (None, []) if measurement else cheaper_plain(self, verdict.artifact)
        if plain:
            verdict = replace(self._verdict([], fall_back), artifact=plain, fallback=verdict.fallback)
        return self._result(verdict, measurement, [*notes, *compared])

    def _compile_ahead(self, artifact: Artifact) -> None:
        if self.device and not self.device.attached and not isinstance(artifact, OnnxArtifact):
            with self.stages.timed("compile"):
                artifact.compile()

    def _result(self, verdict: Verdict, measurement: Measurement | None, notes: Sequence[str]) -> Result:
        artifact = verdict.artifact
        if self.dump:
            self.dump.result(artifact)
        subject = Subject(self.path.name if self.path else "", self.graph, artifact.graph, self.costs, self.sizes)
        return Result(artifact, report_on(self, verdict, measurement, notes), self.source.data_files(), subject)

    @cached_property
    def verifier(self) -> Verifier:
        least = self.device.least_tolerance if self.device else 0
        return Verifier(self.source, self.graph, self.bindings, self.options.tolerance, least)

    def _verdict(self, rules: Sequence[Rule], fall_back: bool) -> Verdict:
        if not self.options.verify:
            return Verdict(self.build(rules), Verification(status="skipped"))
        exact = [rule for rule in rules if rule.exact]
        rungs = [self._rung("all rules", rules)]
        if 0 < len(exact) < len(rules):
            rungs.append(self._rung("exact rules only", exact))
        with self.stages.timed("verify", announced="reference"):
            return self.verifier.choose(rungs, self._rung("no rules", []), fall_back)

    def _rung(self, description: str, rules: Sequence[Rule]) -> Rung:
        def build() -> Artifact:
            artifact = self.build(rules)
            self.stages.announce("verify")
            return artifact

        return Rung(description, build, partial(self._diagnose, rules))

    def _diagnose(self, rules: Sequence[Rule], failed: Artifact, samples: Sequence[Inputs], tolerance: float) -> str:
        traces: list[StageTrace] = []
        outcome = self.search(rules, traces.append)  # Again, as no e-graph is kept while all goes well.
        diagnosis = Diagnosis(
            traces, rules, tolerance, lambda graph: self.artifact(replace(outcome, graph=graph)).open()
        )
        finding = diagnosis.explain(samples)
        if self.dump:
            self.dump.failure(failed, finding)
        return finding

    def _time_kernels(self) -> None:
        from eaves.tuning.timed_costs import TimedCosts  # It imports JAX.

        self.costs = costs = TimedCosts(self.costs, self.sizes)
        with self.stages.timed("measure"):
            costs.settle(lambda: self.search(self.rules).graph)

    def _contest(self, optimized: Artifact) -> tuple[Measurement | None, list[str]]:
        """Its times beside the plain graph's, and notes for the report."""
        if self.device and not self.device.attached:
            return None, ["Nothing was measured, since the device is not attached."]
        try:
            with self.stages.timed("measure"):
                plain = self.artifact(self.search([]))
                # A user's pattern may be wanted for something other than speed.
                measurement = contest(optimized, plain, self.verifier.sampler, not self.patterns.rules)
        except CannotRunError as error:
            return None, [f"Nothing was measured, since the model does not run here: {error}"]
        return measurement, [
            "The plain graph ran faster than the optimized one, and was kept."
        ] * measurement.kept_plain

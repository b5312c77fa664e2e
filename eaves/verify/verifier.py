"""Deciding which result to hand out: with all the rules, with the exact ones, or with none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from eaves.frontends.bindings import Bindings
from eaves.frontends.source import CannotRunError, EndlessRunError, OversizedRunError, Run, Source
from eaves.report import Verification
from eaves.targets.base import Artifact
from eaves.verify.compare import Comparison, Difference, worst
from eaves.verify.precision import decided_outputs, default_tolerance, quantizes_activations, random_outputs
from eaves.verify.samples import Sample, Sampler
from eaves.verify.stand_ins import evaluate_with_stand_ins
from tensor_ir.errors import VerificationError, listed
from tensor_ir.graph import Graph

LOOP_SECONDS = 30
"""Generated inputs may never let a loop end, so the reference is stopped after this long."""

_REDRAWS = 2
_RULE_FREE = "the same graph with no rules applied"


@dataclass(frozen=True)
class Attempt:
    description: str
    build: Callable[[], Artifact]
    diagnose: Callable[[Artifact, Sequence[Mapping[str, Any]], float], str]
    """Says why what `build` gave is beyond this tolerance on these inputs."""


@dataclass(frozen=True)
class Verdict:
    artifact: Artifact
    verification: Verification
    fallback: str | None = None
    warnings: list[str] = field(default_factory=list)

    def require_passed(self) -> None:
        if self.fallback:
            raise VerificationError(
                f"strict allows no fallback, and Eaves {self.fallback}. This is a bug in Eaves, please report it. "
                "Without strict you get a verified result that uses fewer rules"
            )
        if self.verification.status != "passed":
            raise VerificationError(
                f"strict allows no unchecked result: {self.verification.reason}. "
                "Without strict you get the result with a warning"
            )


@dataclass(frozen=True)
class _Reference:
    open: Callable[[], Run]
    samples: list[Sample]
    doubt: str | None = None
    """Why this is only the rule-free graph, not the original run independently."""
    evaluated: bool = False
    """Whether graphs are evaluated in NumPy, for want of a runtime."""


class Verifier:
    def __init__(
        self, source: Source, graph: Graph, bindings: Bindings, tolerance: float | None, least: float = 0
    ) -> None:
        """`graph` is the model as read. The default tolerance is at least `least`."""
        self._source, self._graph, self._constants = source, graph, bindings.constants
        self.sampler = Sampler(graph, source.inputs, bindings.samples)
        # A quantized model rounds millions of values, so on any inputs, the user's too, a few are halfway.
        rounds = bindings.samples and quantizes_activations(graph)
        self._redrawing = Sampler(graph, source.inputs, {}) if rounds else self.sampler
        self._compare = Comparison(
            max(default_tolerance(graph), least) if tolerance is None else tolerance,
            frozenset(random_outputs(graph)),
            frozenset(decided_outputs(graph)),
        )
        self._warnings: list[str] = []

    def choose(self, attempts: Sequence[Attempt], rule_free: Attempt, fall_back: bool) -> Verdict:
        """The first attempt that matches the reference, or else the rule-free graph."""
        try:
            reference = self._reference(rule_free)
        except CannotRunError as error:
            return self._verdict(attempts[0].build(), None, Difference(), [], str(error))
        failures: list[str] = []
        for attempt in attempts:
            artifact = attempt.build()
            difference = self._check(artifact, reference)
            if difference.problem and not failures and reference.doubt is None:
                reference = self._confirmed(reference, rule_free.build())
                if reference.doubt is not None:
                    difference = self._check(artifact, reference)
            if not difference.problem:
                return self._verdict(artifact, reference, difference, failures, reference.doubt, attempt)
            tie = " (a near tie that rounding decides, perhaps)" * difference.may_be_a_tie
            failures.append(
                f"with {attempt.description}, {difference.problem}{tie}: {self._why(attempt, artifact, reference)}"
            )
            if not fall_back:
                raise VerificationError(failures[0])
        artifact = rule_free.build()
        difference = self._check(artifact, reference)
        if difference.problem:
            self._why(rule_free, artifact, reference)  # For the dump's sake.
            raise VerificationError(f"even with no rules, {difference.problem}. Pass verify=False to keep the result")
        return self._verdict(artifact, reference, difference, failures, reference.doubt, rule_free)

    def _why(self, attempt: Attempt, failed: Artifact, reference: _Reference) -> str:
        return attempt.diagnose(failed, [sample.inputs for sample in reference.samples], self._compare.tolerance)

    def _reference(self, rule_free: Attempt) -> _Reference:
        def original() -> Run:
            loops = any(node.op.regions for node in self._graph.all_nodes()) and self.sampler.generates
            session = self._source.open(time_limit=LOOP_SECONDS if loops else None)
            return lambda inputs: session({**inputs, **self._constants})

        try:
            # The session is gone once this returns, before anything is compiled.
            return _Reference(original, self.sampler.samples(original()))
        except EndlessRunError as error:
            raise CannotRunError(f"nothing was compared: on generated inputs, {error}; pass sample_inputs") from None
        except OversizedRunError as error:
            raise CannotRunError(f"nothing was compared: {error}") from None
        except CannotRunError as error:
            doubt = f"{self._source.runtime} cannot run the original model: {error}"
        plain = rule_free.build()
        try:
            if plain.runs_on_reference_runtime:
                run = partial(evaluate_with_stand_ins, plain.graph)
                return _Reference(lambda: run, self.sampler.samples(run), doubt, evaluated=True)
            return _Reference(plain.open, self.sampler.samples(plain.open()), doubt)
        except CannotRunError as error:
            raise CannotRunError(
                f"nothing was compared: {doubt}; nor can the rule-free graph be run: {error}"
            ) from None

    def _confirmed(self, reference: _Reference, plain: Artifact) -> _Reference:
        """The reference, unless even the rule-free graph disagrees with it."""
        problem = self._check(plain, reference).problem
        if problem is None:
            return reference
        try:
            run = plain.open()
            samples = [replace(sample, outputs=run(sample.inputs)) for sample in reference.samples]
        except CannotRunError as error:
            raise VerificationError(f"the original model runs, but not its translation: {error}") from None
        return _Reference(
            plain.open, samples, f"{self._source.runtime} disagrees even with the rule-free graph: {problem}"
        )

    def _check(self, artifact: Artifact, reference: _Reference) -> Difference:
        try:
            run = partial(evaluate_with_stand_ins, artifact.graph) if reference.evaluated else artifact.open()
            first = self._difference(run, reference.samples)
            return self._redrawn(run, reference, first) if first.may_be_a_tie and self._redrawing.generates else first
        except CannotRunError as error:
            return Difference(problem=f"the result cannot run: {error}")

    def _redrawn(self, run: Run, reference: _Reference, first: Difference) -> Difference:
        """A tie belongs to the values drawn; a wrong rule shows on any."""
        tied = "the first generated inputs" if self._redrawing is self.sampler else "the sample inputs"
        for _ in range(_REDRAWS):
            try:
                samples = self._redrawing.samples(reference.open())
            except CannotRunError:
                return first
            again = self._difference(run, samples)
            if not again.problem:
                self._warnings.append(f"on {tied}, {first.problem}, as a near tie would; on others it matched")
            if not again.may_be_a_tie:
                break
        return again

    def _difference(self, run: Run, samples: Sequence[Sample]) -> Difference:
        return worst(self._compare(run(sample.inputs), sample.outputs) for sample in samples)

    def _verdict(
        self,
        artifact: Artifact,
        reference: _Reference | None,
        difference: Difference,
        failures: Sequence[str],
        doubt: str | None,
        attempt: Attempt | None = None,
    ) -> Verdict:
        reasons = [doubt] if doubt else []
        if self._compare.random:
            reasons.append(f"random outputs cannot be compared: {listed(sorted(self._compare.random))}")
        reason = "; ".join(reasons) or None
        verification = Verification(status="unchecked" if reason else "passed", reason=reason)
        warnings = [f"the result is unchecked: {reason}"] if reason else []
        if reference is not None:
            details = {
                "max_error": None if self._compare.random.issuperset(self._graph.output_names) else difference.error,
                "tolerance": self._compare.tolerance,
                "reference": _RULE_FREE if doubt else self._source.reference,
                "ran_on": "NumPy, with stand-ins for opaque ops" if reference.evaluated else artifact.runtime,
                "samples": [sample.shapes for sample in reference.samples],
            }
            verification = verification.model_copy(update=details)
            if blank := reference.samples[0].mostly_nan:
                warnings.append(f"{listed(blank)} came out mostly NaN, which checks little: pass other sample_inputs")
        fallback = f"used {attempt.description}: {'; '.join(failures)}" if failures and attempt else None
        return Verdict(artifact, verification, fallback, [*warnings, *dict.fromkeys(self._warnings)])

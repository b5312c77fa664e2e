"""A model that has been read, with the rules and the costs of its target."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from eaves.artifacts import Artifact, OnnxArtifact
from eaves.frontends.bindings import bind_inputs
from eaves.frontends.layouts import with_layouts
from eaves.frontends.source import Model, open_source
from eaves.options import Options
from eaves.patterns.definition import Setting
from eaves.patterns.job import JobPatterns
from eaves.reporting.dump import Dump
from eaves.stages import Progress, Stages
from eaves.targets.onnx.write import onnx_costs, onnx_rules
from eaves.targets.xla.target import check_donated, find_device, rules_for
from eaves.tuning.store import cpu_profile
from eaves.verify.samples import given_sizes
from egraph.core.rule import Rule
from egraph.cost.estimate import estimate
from egraph.cost.model import CostModel
from egraph.cost.roofline import Roofline
from egraph.effort import DEFAULT, FAST
from egraph.rules import select_rules
from egraph.search import Outcome, search
from egraph.trace import Observer
from lowering.kernels.library import Missing, find_library
from tensor_ir.errors import InvalidInputError, InvalidOptionError
from tensor_ir.graph import Graph
from tensor_ir.ops.kernels.expansion import has_kernels


class Optimizer:
    """Builds artifacts, and checks none. Creating it reads the model."""

    def __init__(
        self,
        model: Model,
        options: Options,
        progress: Progress | None = None,
        *,
        trust: bool = True,
        dump: str | PathLike[str] | None = None,
    ) -> None:
        self.options = options
        self.path = Path(model) if isinstance(model, str | PathLike) else None
        self.portable = options.target == "onnx"
        # A misspelt rule or profile is refused before the model, which may be large, is read.
        self._selected = select_rules(options.numerics == "exact", options.skip_rules)
        rules = rules_for(self._selected, options)
        self.device = find_device(options)
        profile = None if self.portable or self.device else cpu_profile(options.profile)
        self.profile = self.device.profile if self.device else profile

        self.stages = Stages(progress)
        with self.stages.timed("read"):
            self.source = with_layouts(open_source(model, trust=trust), options)
            self.bindings = bind_inputs(self.source.inputs, options)
            self.graph = self.source.read(self.bindings.shapes, self.bindings.constants, self.portable)
        files = [self.path, *self.source.data_files()] if self.path else []
        self.dump = None if dump is None else Dump(dump, self.graph, files)
        check_donated(options, self.graph)
        try:
            self.sizes = given_sizes(self.graph, self.bindings.samples)
        except InvalidInputError as error:
            raise InvalidOptionError(f"sample_inputs: {error}") from None

        self.costs: CostModel
        if self.device:
            self.costs = self.device.costs
        else:
            self.costs = Roofline(profile) if profile else onnx_costs(self.source.as_onnx(self.graph))
        rules = onnx_rules(rules) if self.portable else [rule for rule in rules if rule.family != "portable"]
        setting = Setting(self.costs, self.sizes, exact=options.numerics == "exact", runs_jax=not self.portable)
        self.patterns = JobPatterns(options.patterns, setting)
        self.rules = [*rules, *self.patterns.rules]

    def build(self, rules: Sequence[Rule]) -> Artifact:
        """The target's artifact, with these rules."""
        return self.artifact(self.search(rules, self.dump.stage if self.dump else None))

    def search(self, rules: Sequence[Rule], observer: Observer | None = None) -> Outcome:
        with self.stages.timed("search"):
            return search(
                self.graph,
                rules,
                self.costs,
                sample_sizes=self.sizes,
                max_growth=self.options.growth_limit,
                effort=FAST if self.options.effort == "fast" else DEFAULT,
                on_stage=self.stages.announce,
                observer=observer,
            )

    def without_kernels_warning(self, graph: Graph) -> list[str]:
        """What a result loses where the kernels were wanted, but cannot run."""
        wanted = [rule for rule in self._selected if rule.family == "kernels" and self.options.target == "cpu"]
        if not wanted or not isinstance(library := find_library(), Missing):
            return []
        graphs = graph, self.search([*self.rules, *wanted]).graph
        ours, possible = (estimate(each, self.costs, self.sizes).seconds for each in graphs)
        loss = f"With them this model is predicted to run {ours / possible:.2f} times as fast"
        return [f"{library}. {loss}"] if has_kernels(graphs[1]) else []

    def artifact(self, outcome: Outcome) -> Artifact:
        if self.portable:
            with self.stages.timed("write"):
                return OnnxArtifact(outcome, self.source.as_onnx(self.graph))
        with self.stages.timed("compile"):
            from eaves.targets.xla.artifact import (
                xla_artifact,  # Target onnx does without JAX, which is slow to import.
            )

            return xla_artifact(outcome, self.options, self.device)

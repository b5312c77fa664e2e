"""A model that has been read, with the rules and the costs of its target. It builds artifacts, and checks none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import onnx_ir

from eaves.frontends.bindings import bind_inputs
from eaves.frontends.layouts import with_layouts
from eaves.frontends.opening import Model, open_source
from eaves.options import Options
from eaves.patterns.definition import Setting
from eaves.patterns.job import JobPatterns
from eaves.stages import Progress, Stages
from eaves.targets import TARGETS
from eaves.targets.base import Artifact, open_target
from eaves.verify.samples import given_sizes
from egraph.core.rule import Rule
from egraph.cost.model import CostModel
from egraph.effort import DEFAULT, FAST
from egraph.search import Outcome, search
from egraph.trace import Observer
from tensor_ir.errors import InvalidInputError, InvalidOptionError


class Optimizer:
    def __init__(self, model: Model, options: Options, progress: Progress | None = None, *, trust: bool = True) -> None:
        self.options, self.target, self.stages = options, open_target(options), Stages(progress)
        self.path = Path(model) if isinstance(model, str | PathLike) else None
        with self.stages.timed("read"):
            self.source = with_layouts(open_source(model, trust=trust), options)
            self.bindings = bind_inputs(self.source.inputs, options, TARGETS[options.target].needs_shapes)
            self.graph = self.target.read(self.source, self.bindings)
        try:
            self.sizes = given_sizes(self.graph, self.bindings.samples)
        except InvalidInputError as error:
            raise InvalidOptionError(f"sample_inputs: {error}") from None
        self.costs = self.target.costs()
        setting = Setting(
            self.costs, self.sizes, exact=options.numerics == "exact", runs_jax=self.target.runs_stablehlo
        )
        self.patterns = JobPatterns(options.patterns, setting)
        self.rules = [*self.target.rules, *self.patterns.rules]

    def search(
        self, rules: Sequence[Rule], observer: Observer | None = None, costs: CostModel | None = None
    ) -> Outcome:
        run = partial(
            search,
            rules=rules,
            costs=costs or self.costs,
            sample_sizes=self.sizes,
            max_growth=self.options.growth_limit,
            effort=FAST if self.options.effort == "fast" else DEFAULT,
            on_stage=self.stages.announce,
            observer=observer,
        )
        with self.stages.timed("search"):
            return self.patterns.around(run, self.graph, rules)

    def build(self, outcome: Outcome) -> Artifact:
        with self.stages.timed(self.target.build_stage):
            return self.target.build(outcome)

    def translated(self, exposed: Sequence[str] = ()) -> Artifact:
        """With no rules, but through the reader and the writer. `exposed` names the source's values to give."""
        shapes, constants = self.bindings.shapes, self.bindings.constants
        # A copy, as a target may hand back the source itself for the very graph that it read.
        graph = self.source.read(shapes, constants, self.target, exposed) if exposed else replace(self.graph)
        return self.build(search(graph, [], self.costs))

    def pass_through(self, nodes: Mapping[onnx_ir.Node, bool]) -> bool:
        """Read the model again with these nodes untouched, if that changes anything."""
        if changed := self.target.pass_through(nodes):
            with self.stages.timed("read"):
                self.graph = self.target.read(self.source, self.bindings)
        return changed

    def finished(self, artifact: Artifact) -> Artifact:
        if not self.target.attached:
            with self.stages.timed(self.target.build_stage):
                artifact.finish()
        return artifact

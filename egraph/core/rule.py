"""What a rule is: a name, a left side that egglog matches, and a function that guards and builds the right side."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Any

from egraph.core.pattern import PatternNode, parse
from egraph.core.wide import Part
from tensor_ir.graph import Node


class Stage(Flag):
    """The search saturates and extracts twice, so that the variants of one stage do not multiply the other's."""

    ALGEBRA = auto()
    """What to compute: folded scales, moved slices, recognized composites."""
    SCHEDULE = auto()
    """How to compute it: layouts, algorithms, merged matmuls."""
    BOTH = ALGEBRA | SCHEDULE


Example = Callable[..., Node]
"""Builds a small graph from an `egraph.core.sketch.Sketch`."""


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    family: str
    identity: str
    patterns: tuple[str, ...]
    build: Callable[..., Any]
    """Takes the captures that its parameters name, and gives a value equal to `root`, or None."""
    exact: bool
    stage: Stage
    fires: Example | None = None
    holds_back: Example | None = None
    grouped_by: str = ""
    """If set, `build` takes all the matches that share this capture at once, and gives (root, value) pairs.

    Such a rule sees only the stage's input graph: fed its own results it would never stop.
    """
    packs_weights: bool = False
    """Whether its results hold a weight in 16 bits where that changes no value, which other rules should not spoil."""
    wide: tuple[Part, ...] = ()
    """In place of `patterns`: the results of a left side that is too wide for one query. They must share a value.

    Whenever the other rules are saturated, `build` takes the `WideMatches`, and gives (root, value) pairs.
    """

    @cached_property
    def terms(self) -> list[PatternNode]:
        return [term for pattern in self.patterns for term in parse(pattern)]

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.build).parameters)

    def apply(self, captures: Mapping[str, Any]) -> Node | None:
        result: Node | None = self.build(**{name: captures[name] for name in self.parameters if name in captures})
        return result


class Family:
    """Collects the rules of one file. A rule takes its name and its identity from its function."""

    def __init__(self, name: str, stage: Stage = Stage.BOTH, *, packs_weights: bool = False) -> None:
        self.name, self.stage, self._packs_weights = name, stage, packs_weights
        self.rules: list[Rule] = []

    def rule(
        self,
        *patterns: str,
        exact: bool,
        fires: Example,
        holds_back: Example | None = None,
        stage: Stage | None = None,
        grouped_by: str = "",
    ) -> Callable[[Callable[..., Node | Sequence[tuple[Node, Node]] | None]], Rule]:
        def declare(build: Callable[..., Any]) -> Rule:
            name, identity = build.__name__.replace("_", "-"), (inspect.getdoc(build) or "").split("\n")[0]
            options = exact, stage or self.stage, fires, holds_back, grouped_by, self._packs_weights
            self.rules.append(Rule(name, self.name, identity, patterns, build, *options))
            return self.rules[-1]

        return declare

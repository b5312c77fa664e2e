"""What an observer of the search is shown."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from egraph.core.rule import Stage
from egraph.core.terms import Terms
from egraph.extract.choose import Choice, Chooser
from tensor_ir.graph import Graph


@dataclass(frozen=True)
class StageTrace:
    """One stage of the search, on the model or on one of its regions."""

    stage: Stage
    graph: Graph
    """What the stage started from."""
    terms: Terms
    chooser: Chooser
    seconds_per_weight_byte: float
    choice: Choice
    kept: bool
    """Whether the search went on with the choice, rather than with `graph`."""

    @property
    def in_region(self) -> bool:
        return not self.graph.output_names


Observer: TypeAlias = Callable[[StageTrace], None]

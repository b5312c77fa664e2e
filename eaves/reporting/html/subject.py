"""What the HTML report is drawn from, beyond the JSON report."""

from collections.abc import Mapping
from dataclasses import dataclass

from egraph.cost.model import CostModel
from tensor_ir.graph import Graph


@dataclass(frozen=True)
class Subject:
    name: str
    """The model's file name, or "" for a model in memory."""
    before: Graph
    after: Graph
    costs: CostModel
    sample_sizes: Mapping[str, int]

"""What the HTML report is drawn from, beyond the JSON report."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from egraph.cost.model import CostModel
from tensor_ir.graph import Graph


@dataclass(frozen=True)
class Subject:
    name: str
    """The model's file name, or "" for a model in memory."""
    before: Graph
    """The baseline."""
    after: Graph
    costs: CostModel
    sample_sizes: Mapping[str, int]
    node_ops: Mapping[str, str] = field(default_factory=dict)
    """The op of each node of the model, by its name."""
    folded: Mapping[str, int] = field(default_factory=dict)
    """By op, the nodes of the model that were gone before the search."""

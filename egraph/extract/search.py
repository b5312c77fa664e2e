"""The steps of an extraction, in order."""

from collections.abc import Mapping

from egraph.extract.budget import Budget
from egraph.extract.frontier import search_frontiers
from egraph.extract.greedy import greedy
from egraph.extract.problem import Extraction, Problem, reached
from egraph.extract.simplify import simplify
from egraph.extract.windows import polish

WORK_PER_EFFORT = 2e5


def extract(problem: Problem, start: Mapping[int, int] | None = None, effort: float = 1.0) -> Extraction:
    """The cheapest acyclic choice of nodes found for the roots, with a shared class paid for once.

    `start` maps classes to the nodes of the input graph, and the result is never dearer. Gaps and cycles in it are
    repaired. `effort` scales a budget of work, so the same arguments give the same result.
    """
    buildable = greedy(problem, start or {})
    if unbuildable := [root for root in problem.roots if root not in buildable]:
        raise ValueError(f"root classes {unbuildable} cannot be built without a cycle or an empty class")
    simplified = simplify(problem, buildable)
    small = simplified.problem
    best = min(
        (reached(small, choices, small.roots) for choices in (simplified.choices, search_frontiers(small, 24))),
        key=small.cost_of,
    )
    best, stop_reason = polish(small, best, Budget(WORK_PER_EFFORT * effort))
    choices = reached(problem, simplified.restore(best), problem.roots)
    return Extraction(choices, problem.cost_of(choices), stop_reason)

"""The steps of an extraction, in order."""

import math
from collections.abc import Mapping
from dataclasses import replace

from egraph.extract.exact import solve_exactly
from egraph.extract.frontier import widening_searches
from egraph.extract.greedy import greedy
from egraph.extract.problem import Budget, Extraction, ExtractionProblem, reached
from egraph.extract.simplify import Simplified, simplify

# All at effort 1. They grow with its square.
BASE_WORK = 2.5e5
WORK_PER_NODE = 4
MAX_EXACT_NODES = 100
_NEXT_BEAM = 1.5  # a wider beam starts only with this many times the work of the last one left


def extract(problem: ExtractionProblem, start: Mapping[int, int] | None = None, effort: float = 1.0) -> Extraction:
    """The cheapest acyclic choice of nodes found for the roots, with a shared class paid for once.

    `start` maps classes to the nodes of the input graph, and the result never costs more. Gaps and cycles in it are
    repaired. `effort` scales a budget of work, so the same arguments give the same result.
    """
    buildable = greedy(problem, start or {})
    if unbuildable := [root for root in problem.roots if root not in buildable]:
        raise ValueError(f"root classes {unbuildable} cannot be built without a cycle or an empty class")
    simplified = simplify(problem, buildable)
    best, stop_reason = _improve(simplified.problem, simplified.start(), effort)
    choices = reached(problem, simplified.restore(best), problem.roots)
    return Extraction(choices, problem.cost_of(choices), stop_reason)


def _improve(problem: ExtractionProblem, best: dict[int, int], effort: float) -> tuple[dict[int, int], str]:
    if len(best) == len(problem.owners):
        return best, "optimal"
    work = effort**2 * (BASE_WORK + WORK_PER_NODE * len(problem.owners))
    budget = Budget(work)
    previous, left, stop_reason = math.inf, work, None
    for found in widening_searches(problem, budget):
        best = min(best, found, key=problem.cost_of)
        if (stop_reason := budget.stop_reason) or problem.cost_of(found) >= previous:
            break
        if budget.work < _NEXT_BEAM * (left - budget.work):
            stop_reason = "budget"
            break
        previous, left = problem.cost_of(found), budget.work

    max_nodes = effort**2 * MAX_EXACT_NODES
    budget = Budget(work)
    if len(problem.owners) <= max_nodes:
        best, proved = solve_exactly(problem, best, budget)
        return best, "optimal" if proved else budget.stop_reason or "budget"
    if len(best) < max_nodes and len((core := _without_expensive_nodes(problem, best)).problem.owners) <= max_nodes:
        solved, _ = solve_exactly(core.problem, core.start(), budget)
        return reached(problem, core.restore(solved), problem.roots), budget.stop_reason or stop_reason or "converged"
    return best, stop_reason or "converged"


def _without_expensive_nodes(problem: ExtractionProblem, best: dict[int, int]) -> Simplified:
    """The part of a problem in which no node costs more than twice the most expensive of `best`."""
    limit = 2 * max(problem.costs[node] for node in best.values())
    nodes = zip(problem.owners, problem.children, problem.costs, strict=True)
    # A node that needs its own class can never be built.
    blocked = replace(problem, children=[needs if cost <= limit else (eclass,) for eclass, needs, cost in nodes])
    return simplify(blocked, greedy(blocked, best))

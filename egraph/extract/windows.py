"""Improve a solution by solving stretches of it exactly, with the rest held fixed."""

from collections import defaultdict

from egraph.extract.budget import Budget
from egraph.extract.exact import solve_exactly
from egraph.extract.greedy import greedy
from egraph.extract.problem import Problem, reached
from egraph.extract.simplify import simplify

FIRST_WIDTH = 24
MAX_WINDOW_NODES = 4000


def polish(problem: Problem, best: dict[int, int], budget: Budget) -> tuple[dict[int, int], str]:
    """Sweep overlapping windows over `best`, twice as wide each time. Also returns why the search stopped."""
    members: dict[int, list[int]] = defaultdict(list)
    for node, eclass in enumerate(problem.owners):
        members[eclass].append(node)
    width = FIRST_WIDTH
    while width < len(best):
        begin = 0
        while begin + width // 2 < len(best):
            if reason := budget.stop_reason:
                return best, reason
            best = _solve_window(problem, members, best, begin, begin + width, budget)
            begin += width // 2
        width *= 2
    if len(problem.owners) > MAX_WINDOW_NODES:
        return best, budget.stop_reason or "converged"
    best, proved = solve_exactly(problem, best, budget)
    return best, "optimal" if proved else budget.stop_reason or "converged"


def _solve_window(
    problem: Problem, members: dict[int, list[int]], best: dict[int, int], begin: int, end: int, budget: Budget
) -> dict[int, int]:
    """What comes before the window is free, and what comes after it is out of reach, so no cycle can leave it."""
    order = list(best)
    inside, before, after = order[begin:end], set(order[:begin]), set(order[end:])
    wanted = {*problem.roots, *(child for eclass in after for child in problem.children[best[eclass]])}
    nodes: list[int] = []
    queue, seen = list(inside), set(order)
    for eclass in queue:
        if len(nodes) > MAX_WINDOW_NODES and eclass not in best:
            break
        for node in members[eclass]:
            if after.isdisjoint(problem.children[node]):
                nodes.append(node)
                queue.extend(child for child in problem.children[node] if child not in seen)
                seen.update(problem.children[node])
    budget.spend(2 * len(best) + 20 * len(nodes))
    window = Problem(
        [problem.owners[node] for node in nodes],
        [tuple(child for child in problem.children[node] if child not in before) for node in nodes],
        [problem.costs[node] for node in nodes],
        tuple(eclass for eclass in inside if eclass in wanted),
    )
    current = {eclass: index for index, eclass in enumerate(window.owners) if best.get(eclass) == nodes[index]}
    small = simplify(window, greedy(window, current))
    solved, _ = solve_exactly(small.problem, reached(small.problem, small.choices, small.problem.roots), budget)
    changes = {eclass: nodes[index] for eclass, index in small.restore(solved).items()}
    return min(best, reached(problem, best | changes, problem.roots), key=problem.cost_of)

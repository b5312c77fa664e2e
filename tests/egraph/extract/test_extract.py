import itertools
import math
import random

import pytest

from egraph.extract import Problem, extract


def problem_of(nodes, roots):
    """`nodes` holds (class, children, cost)."""
    owners, children, costs = zip(*nodes, strict=True)
    return Problem(owners, children, costs, tuple(roots))


def random_problem(seed):
    rng = random.Random(seed)
    classes = rng.randint(3, 8)
    nodes = []
    for eclass in range(classes):
        for _ in range(rng.choice([0, 2, 2, 2, 3, 3, 3, 3])):
            children = tuple(rng.choices(range(classes), k=rng.choice([0, 1, 1, 1, 2, 2, 3])))
            cost = rng.choice([0, 1e-9, rng.random() * 1e-3, rng.random() * 1e-3]) + (0 if children else 1e-3)
            nodes.append((eclass, children, cost))
    return problem_of([*nodes, (classes, (), 0.0)], rng.choices(range(classes), k=rng.randint(1, 3)))


def cost_of_selection(problem, selection):
    """Infinite if the roots meet a cycle or a class without a node."""
    done = {}

    def visit(eclass, path):
        if eclass in path or eclass not in selection:
            return False
        done[eclass] = problem.costs[selection[eclass]]
        return all(visit(child, path | {eclass}) for child in problem.children[selection[eclass]])

    return math.fsum(done.values()) if all(visit(root, set()) for root in problem.roots) else math.inf


def selections(problem):
    members = {}
    for node, eclass in enumerate(problem.owners):
        members.setdefault(eclass, []).append(node)
    return [dict(zip(members, nodes, strict=True)) for nodes in itertools.product(*members.values())]


def checked(problem, start=None, effort=1.0):
    result = extract(problem, start, effort)
    built, needed = set(), set(problem.roots)
    for eclass, node in result.choices.items():
        assert problem.owners[node] == eclass
        assert built.issuperset(problem.children[node])
        built.add(eclass)
        needed.update(problem.children[node])
    assert built == needed
    assert result.cost == math.fsum(problem.costs[node] for node in result.choices.values())
    return result


@pytest.mark.parametrize("seed", range(150))
def test_matches_brute_force_from_any_start(seed):
    problem = random_problem(seed)
    candidates = selections(problem)
    optimum = min(cost_of_selection(problem, selection) for selection in candidates)
    if optimum == math.inf:
        with pytest.raises(ValueError, match="cannot be built"):
            extract(problem)
        return
    start = random.Random(seed).choice(candidates)  # often cyclic
    for given in (None, start, dict(list(start.items())[::2])):
        result = checked(problem, given)
        assert result.cost == pytest.approx(optimum, rel=1e-12, abs=0)
        assert result.stop_reason == "optimal"

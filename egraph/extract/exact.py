"""Extraction as an integer linear program (ILP), solved by HiGHS, with cycles ruled out as they turn up."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import highspy
import numpy as np

from egraph.extract.graphs import strong_components
from egraph.extract.greedy import greedy
from egraph.extract.problem import Budget, ExtractionProblem, reached

# HiGHS's tolerances are absolute, about 1e-6: at this total, they are 1e-12 of the cost.
SCALED_TOTAL = 1e6
OPTIONS: dict[str, Any] = {"output_flag": False, "parallel": "off", "mip_rel_gap": 0.0, "mip_max_nodes": 200}


def solve_exactly(problem: ExtractionProblem, best: dict[int, int], budget: Budget) -> tuple[dict[int, int], bool]:
    """Improve on `best` in a simplified problem, and say whether the result is proved optimal."""
    program = _Program(problem, problem.cost_of(best))
    program.forbid_cycles(node for node, children in enumerate(problem.children) if len(children) == 1)
    while not budget.stop_reason:
        picked, proved = program.solve(best, budget)
        repaired = reached(problem, greedy(problem, picked), problem.roots)
        best = min(best, repaired, key=problem.cost_of)
        if not proved or problem.cost_of(best) <= problem.cost_of(picked) or not program.forbid_cycles(picked.values()):
            return best, proved
    return best, False


class _Program:
    """A column per node (is it chosen?), then one per class (is it built?)."""

    def __init__(self, problem: ExtractionProblem, ceiling: float) -> None:
        self.problem = problem
        self.members: dict[int, list[int]] = defaultdict(list)
        for node, eclass in enumerate(problem.owners):
            self.members[eclass].append(node)
        nodes = len(problem.owners)
        self.column = {eclass: nodes + index for index, eclass in enumerate(self.members)}
        size = nodes + len(self.members)
        costs, lower, upper = np.zeros(size), np.zeros(size), np.ones(size)
        costs[:nodes] = problem.costs
        upper[costs > ceiling] = 0
        lower[[self.column[root] for root in problem.roots]] = 1
        self.highs = highspy.Highs()  # type: ignore[no-untyped-call]
        for option, value in OPTIONS.items():
            self.highs.setOptionValue(option, value)
        self.highs.addVars(size, lower, upper)
        self.highs.changeColsCost(size, np.arange(size), np.minimum(costs, ceiling) / ceiling * SCALED_TOTAL)
        self.highs.changeColsIntegrality(size, np.arange(size), np.ones(size, np.uint8))
        for eclass, members in self.members.items():
            self._require([self.column[eclass]], members, slack=0)
            users: dict[int, list[int]] = defaultdict(list)
            for node in members:
                for child in problem.children[node]:
                    users[child].append(node)
            for child, nodes_that_use in users.items():
                self._require(nodes_that_use, [self.column[child]])

    def _require(self, these: list[int], those: list[int], slack: float = highspy.kHighsInf) -> None:
        """sum(these) <= sum(those), by at most `slack`."""
        signs = [-1.0] * len(these) + [1.0] * len(those)
        self.highs.addRow(0, slack, len(signs), np.array(these + those), np.array(signs))

    def forbid_cycles(self, nodes: Iterable[int]) -> bool:
        """For each cycle among `nodes`: if any of its classes is built, one is built from outside it."""
        owners, children = self.problem.owners, self.problem.children
        labels = strong_components((owners[node], child) for node in nodes for child in children[node])
        components: dict[int, set[int]] = defaultdict(set)
        for eclass, label in labels.items():
            components[label].add(eclass)
        cycles = [component for component in components.values() if len(component) > 1]
        for cycle in cycles:
            exits = [node for eclass in cycle for node in self.members[eclass] if cycle.isdisjoint(children[node])]
            for eclass in cycle:
                inward = [node for node in self.members[eclass] if not cycle.isdisjoint(children[node])]
                self._require(inward, [node for node in exits if owners[node] != eclass])
        return bool(cycles)

    def solve(self, start: dict[int, int], budget: Budget) -> tuple[dict[int, int], bool]:
        values = np.zeros(self.highs.getNumCol())
        values[[*start.values(), *(self.column[eclass] for eclass in start)]] = 1
        self.highs.setSolution(len(values), np.arange(len(values)), values)
        self.highs.setOptionValue("time_limit", budget.seconds)
        self.highs.run()
        budget.spend(5000 + 20 * self.highs.getNumNz() + 300 * self.highs.getInfo().simplex_iteration_count)
        chosen = np.flatnonzero(np.array(self.highs.getSolution().col_value[: len(self.problem.owners)]) > 0.5)
        proved = self.highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
        return {self.problem.owners[node]: node for node in chosen.tolist()}, proved

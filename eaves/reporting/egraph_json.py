"""A stage's e-graph in the JSON of egraph-serialize, which egraph-visualizer and extraction-gym read.

It is the very problem that extraction solved: a class is a value in one form, and a node is a priced way to get it.
"""

from collections import defaultdict
from typing import Any

from eaves.reporting.graph_text import op_text
from egraph.extract import ExtractionProblem
from egraph.trace import StageTrace
from tensor_ir.walk import post_order

_MICROSECONDS = 1e6
"""Costs in seconds would lie below the tolerances of the solvers that read them."""


def egraph_json(trace: StageTrace) -> dict[str, Any]:
    problem = trace.chooser.problem(trace.seconds_per_weight_byte)
    members = _members(problem)
    needed = post_order(problem.roots, lambda state: [x for way in members[state] for x in problem.children[way]])
    places = list(trace.chooser.states)
    nodes, classes = {}, {}
    for state in needed:
        value, form = trace.terms.value(places[state][0]), places[state][1]
        classes[f"c{state}"] = {"type": str(value.type), "form": form, "sources": ", ".join(value.sources)}
        for way in members[state]:
            enode, offer = trace.chooser.ways[way]
            nodes[f"n{way}"] = {
                "op": op_text(enode.node.op) if enode else f"{offer.needs[0]} to {offer.form}",
                "children": [f"n{members[child][0]}" for child in problem.children[way]],
                "eclass": f"c{state}",
                "cost": problem.costs[way] * _MICROSECONDS,
                "rule": enode.rule if enode else "",
                "chosen": trace.choice.ways.get(state) == way,
            }
    roots = [f"c{root}" for root in dict.fromkeys(problem.roots)]
    return {"nodes": nodes, "root_eclasses": roots, "class_data": classes}


def _members(problem: ExtractionProblem) -> dict[int, list[int]]:
    """Each class's nodes, less those that cannot be computed: the format cannot name a class that has no node."""
    readers = defaultdict(list)
    for way, children in enumerate(problem.children):
        for child in set(children):
            readers[child].append(way)
    missing = [len(set(children)) for children in problem.children]
    ready = [way for way, count in enumerate(missing) if not count]
    members: dict[int, list[int]] = defaultdict(list)
    for way in ready:
        members[problem.owners[way]].append(way)
        for reader in readers.pop(problem.owners[way], ()):
            missing[reader] -= 1
            if not missing[reader]:
                ready.append(reader)
    return members

"""Which rules shaped the result, and which nodes of the source model each of them touched.

A rule that only removes nodes builds none of the result. So this follows, in each class, the equations that lead
from the node that a reader asked for to the node that extraction chose.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from egraph.core.terms import Equation, Terms
from egraph.trace import StageTrace
from tensor_ir.graph import Node
from tensor_ir.walk import post_order

_Form: TypeAlias = tuple[int, tuple[int, ...]]
"""An op and the classes of its operands: what congruent nodes share."""


class Provenance:
    """Collects the stages of one search."""

    def __init__(self) -> None:
        self._touched: dict[str, dict[str, None]] = defaultdict(dict)
        self._absorbed: dict[str, dict[str, None]] = defaultdict(dict)
        """For a source node, those that a rewrite took into it, as a batch norm takes in its convolution."""

    @property
    def rule_sources(self) -> dict[str, list[str]]:
        return {rule: list(sources) for rule, sources in self._touched.items()}

    def add(self, trace: StageTrace) -> None:
        steps = [(enode.rule, node) for node, enode in trace.choice.enodes.items() if enode.rule]
        steps += [(equation.rule, equation.root) for equation in (*_Paths(trace).equations(), *_lineage(trace))]
        self._absorb(trace, [node for _, node in steps])
        for rule, sources in dict.fromkeys((rule, node.sources) for rule, node in steps):
            self._touched[rule].update(dict.fromkeys(post_order(sources, lambda name: self._absorbed.get(name, ()))))

    def _absorb(self, trace: StageTrace, rewritten: list[Node]) -> None:
        """Credit each source node that has vanished to the nearest rewritten one that read it."""
        heirs = {source for node in rewritten for source in node.sources}
        present = heirs.union(*(node.sources for node in trace.choice.enodes))
        heir_of: dict[Node, str] = {}
        for node in reversed(trace.graph.nodes):
            heir = next((source for source in node.sources if source in heirs), None)
            if present.isdisjoint(node.sources) and (heir := heir_of.get(node)) is not None:
                self._absorbed[heir].update(dict.fromkeys(node.sources))
            if heir is not None:
                heir_of.update((operand, heir) for operand in node.inputs if operand.inputs)


def _lineage(trace: StageTrace) -> list[Equation]:
    """The equations that built the chosen nodes, those that built what these rewrote, and so on."""
    builders: dict[Node, Equation | None] = dict.fromkeys(trace.graph.nodes)
    for equation in trace.terms.equations:
        pending = [equation.value]
        for node in pending:
            if node not in builders:
                builders[node] = equation
                pending += node.inputs
    chosen = (enode.node for enode in trace.choice.enodes.values())
    ancestors = post_order(chosen, lambda node: [builder.root] if (builder := builders.get(node)) else [])
    return [builder for node in ancestors if (builder := builders.get(node))]


class _Paths:
    def __init__(self, trace: StageTrace) -> None:
        self._terms, self._given = trace.terms, trace.graph.nodes
        neighbours: dict[_Form, list[tuple[Node, Node, Equation]]] = defaultdict(list)
        for equation in trace.terms.equations:
            for near, far in ((equation.root, equation.value), (equation.value, equation.root)):
                neighbours[_form(trace.terms, near)].append((near, far, equation))
        reached = [_form(trace.terms, enode.node) for enode in trace.choice.enodes.values()]
        self._onward: dict[_Form, tuple[Node, Equation] | None] = dict.fromkeys(reached)
        """The next step from each form toward a chosen one."""
        for form in reached:
            for near, far, equation in neighbours.get(form, ()):
                if (key := _form(trace.terms, far)) not in self._onward:
                    self._onward[key] = near, equation
                    reached.append(key)

    def equations(self) -> Iterator[Equation]:
        for node in post_order(self._given, self._needs):
            if step := self._step(node):
                yield step[1]

    def _step(self, node: Node) -> tuple[Node, Equation] | None:
        return self._onward.get(_form(self._terms, node))

    def _needs(self, node: Node) -> tuple[Node, ...]:
        return (step[0],) if (step := self._step(node)) else node.inputs


def _form(terms: Terms, node: Node) -> _Form:
    return terms.op_id(node.op), tuple([terms.add(operand) for operand in node.inputs])

"""A wide left side is matched part by part, through moves, for any rule that has one."""

from dataclasses import dataclass

import numpy as np
import pytest

from egraph.core.rule import Rule, Stage
from egraph.core.saturate import saturate
from egraph.core.sketch import Sketch
from egraph.core.wide import Part
from egraph.rules import select_rules
from tensor_ir import build
from tensor_ir.build import add, call
from tensor_ir.fold import compact_weight


@pytest.fixture
def s():
    return Sketch({}, np.random.default_rng(0))


def matched(graph, *results, rules=(), exact=True):
    """For each root that has a match, the node that each of the results is."""
    found = []

    def note(matches):
        for root in matches.roots:
            if match := next(matches.at(root), None):
                found.append([matches.terms.value(match.ops[part].value) for part in results])
        return []

    saturate(graph, [*rules, Rule("wide", "test", "", (), note, exact, Stage.BOTH, wide=results)])
    return found


def test_more_ops_than_there_are_iterations_match_through_moves(s):
    part, value = Part("x"), s.x("3 4")
    for _ in range(120):
        part, value = Part("sin", (part,)), call("sin", build.transpose(value, (1, 0)))
    assert matched(s.graph([value]), part) == [[value]]
    assert matched(s.graph([value]), Part("sin", (part,))) == []


def test_what_is_used_twice_must_be_one_value(s):
    x, y, inner = s.x("3"), s.x("3"), Part("sin", (Part("x"),))
    same, other = (add(call("sin", x), call("cos", call("sin", each))) for each in (x, y))
    assert matched(s.graph([same, other]), Part("add", (Part("cos", (inner,)), inner))) == [[same]]


def test_a_variable_admits_only_what_it_asks_for(s):
    @dataclass(eq=False)
    class Weight(Part):
        def admits(self, node):
            return compact_weight(node) is not None

    x = s.x("3 3")
    by_weight, by_input = build.matmul(x, s.w("3 3")), build.matmul(x, x)
    assert matched(s.graph([by_weight, by_input]), Part("dot", (Part("x"), Weight("w")))) == [[by_weight]]


def test_a_further_result_is_found_beside_the_first(s):
    x, y, shared = s.x("3"), s.x("3"), Part("x")
    outputs = [call("cos", y), call("sin", x), call("cos", x), call("sin", s.x("3"))]
    assert matched(s.graph(outputs), Part("sin", (shared,)), Part("cos", (shared,))) == [outputs[1:3]]


def test_it_sees_what_the_other_rules_add(s):
    graph, scaled = s.graph([build.div(s.x("3"), 8)]), Part("mul", (Part("x"), Part("c")))
    assert matched(graph, scaled) == []
    assert matched(graph, scaled, rules=select_rules()) == [list(graph.outputs)]


def test_only_an_exact_rule_is_shown_what_feeds_a_rounding(s):
    value, part = call("neg", s.x("3")), Part("neg", (Part("x"),))
    graph = s.graph([call("floor", value)])
    assert (matched(graph, part), matched(graph, part, exact=False)) == ([[value]], [])

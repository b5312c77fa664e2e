"""The rules that only patterns bring, under the checks of the built-in ones."""

import pytest

from eaves.patterns.variants import FAMILY, reopening
from egraph.core.rule import Stage
from egraph.core.saturate import saturate
from egraph.rules import RULES
from tests.egraph.test_rules import changes, check_classes, sketch_graph


@pytest.mark.parametrize("rule", [*FAMILY.rules, reopening(["f"])], ids=lambda rule: rule.name)
def test_rule_fires_keeps_values_and_stops_among_the_others(rule):
    graph, sizes = sketch_graph(rule.fires, 0, symbolic=False)
    assert changes(graph, rule)
    assert not rule.holds_back or not changes(sketch_graph(rule.holds_back, 0, symbolic=False)[0], rule)
    if rule in FAMILY.rules:
        saturated = saturate(graph, [*FAMILY.rules, *(each for each in RULES if Stage.ALGEBRA in each.stage)])
        assert saturated.stop_reason == "saturated"
        check_classes(graph, saturated.terms, sizes, exact=False)

"""Every rule against the reference evaluator: whatever it puts in one class must have one value."""

import string

import numpy as np
import pytest

from egraph.core.saturate import saturate
from egraph.core.sketch import Sketch
from egraph.rules import RULES, select_rules
from tensor_ir.binding import bind
from tensor_ir.dims import symbol
from tensor_ir.errors import InvalidOptionError
from tensor_ir.evaluate import evaluate
from tensor_ir.graph import Graph, Node

each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)


def sketch_graph(example, seed, symbolic):
    """The example's graph, and a size for each letter. Small sizes often coincide, which hides nothing from values."""
    generator = np.random.default_rng(seed)
    sizes = {
        letter: int(generator.integers(0 if symbolic else 1 if seed else 2, 5)) for letter in string.ascii_lowercase
    }
    sketch = Sketch({letter: symbol(letter) for letter in sizes} if symbolic else sizes, generator)
    return sketch.graph([example(sketch)]), sizes


def check_classes(graph, terms, sizes, exact):
    """Run each e-node on its children's values, and compare it with its class."""
    generator = np.random.default_rng(0)
    types = [bind(node.type, sizes) for node in graph.inputs]
    inputs = [np.asarray(2 * generator.standard_normal(type_.shape)).astype(type_.dtype) for type_ in types]
    for number, enodes in terms.classes().items():
        if len(enodes) == 1:
            continue
        members = [Node(e.node.op, [terms.value(x) for x in e.children]) if e.children else e.node for e in enodes]
        wanted, *found = evaluate(Graph(graph.inputs, (terms.value(number), *members)), inputs)
        for enode, values in zip(enodes, found, strict=True):
            assert (values.shape, values.dtype) == (wanted.shape, wanted.dtype)
            share = 5e-3 if wanted.dtype == np.float16 else 2e-5
            limit = 0 if exact else share * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(
                values.astype(float), wanted.astype(float), rtol=0, atol=limit, err_msg=enode.rule
            )


def changes(graph, rule):
    before, after = saturate(graph, []).terms, saturate(graph, [rule]).terms
    return (len(after.enodes), len(after.classes())) != (len(before.enodes), len(before.classes()))


@each_rule
def test_rule_fires_on_its_example(rule):
    assert rule.identity
    assert changes(sketch_graph(rule.fires, 0, symbolic=False)[0], rule)


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule.holds_back], ids=lambda rule: rule.name)
def test_guard_holds_the_rule_back(rule):
    assert not changes(sketch_graph(rule.holds_back, 0, symbolic=False)[0], rule)


@each_rule
@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_rule_keeps_values(rule, symbolic):
    for seed in range(5):
        graph, sizes = sketch_graph(rule.fires, seed, symbolic)
        check_classes(graph, saturate(graph, [rule]).terms, sizes, rule.exact)


@each_rule
def test_all_rules_together_keep_values_and_stop(rule):
    for example in filter(None, (rule.fires, rule.holds_back)):
        graph, sizes = sketch_graph(example, 1, symbolic=False)
        saturated = saturate(graph, RULES)
        assert saturated.stop_reason == "saturated"
        check_classes(graph, saturated.terms, sizes, exact=False)


def test_names_are_distinct():
    names = [*{rule.family for rule in RULES}, *(rule.name for rule in RULES)]
    assert len(set(names)) == len(names)


def test_selection_by_family_name_and_exactness():
    chosen = select_rules(exact=True, skip=["reshape", "sink-transpose"])
    assert "compose-transposes" in {rule.name for rule in chosen}
    assert all(rule.exact and rule.family != "reshape" and rule.name != "sink-transpose" for rule in chosen)
    with pytest.raises(InvalidOptionError, match="Did you mean 'layout'"):
        select_rules(skip=["layuot"])

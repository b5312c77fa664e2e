"""Every rule against the reference evaluator: whatever it puts in one class must have one value."""

import string
from functools import partial
from types import NoneType
from typing import get_args, get_type_hints

import numpy as np
import pytest

from egraph.core.saturate import saturate
from egraph.core.sketch import Sketch
from egraph.rules import RULES, select_rules
from tensor_ir import build
from tensor_ir.binding import bind, symbols_in
from tensor_ir.dims import symbol
from tensor_ir.errors import InvalidOptionError
from tensor_ir.evaluate import evaluate
from tensor_ir.graph import Graph, Node
from tensor_ir.ops.leaves import ConstantOp
from tensor_ir.types import is_float

NEED_STATIC_SHAPES = {"attention-by-cudnn"}
SPECIAL_VALUES = [np.inf, -np.inf, np.nan, 0.0, -0.0]

each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)


def sketch_graph(example, seed, symbolic):
    """The example's graph, and a size for each letter. Small sizes often coincide, which hides nothing from values."""
    generator = np.random.default_rng(seed)
    sizes = {
        letter: int(generator.integers(0 if symbolic else 1 if seed else 2, 5)) for letter in string.ascii_lowercase
    }
    sketch = Sketch({letter: symbol(letter) for letter in sizes} if symbolic else sizes, generator)
    return sketch.graph([example(sketch)]), sizes


def with_special_values(array, generator):
    """With infinities, NaNs and zeros of both signs in some places: now in few, and now in most."""
    if not is_float(array.dtype):
        return array
    specials = generator.choice(generator.permutation(SPECIAL_VALUES)[: generator.integers(2, 6)], array.shape)
    return np.where(generator.random(array.shape) < generator.choice([0.2, 0.9]), specials, array).astype(array.dtype)


def with_constants(graph, change):
    def changed(node, operands):
        if isinstance(node.op, ConstantOp) and is_float(node.dtype):
            return build.constant(change(node.op.weight.load()), node.dtype)
        return Node(node.op, operands)

    return graph.rebuild(changed)


def check_classes(graph, terms, sizes, exact, change_input=lambda array: array):
    """Run each e-node on its children's values, and compare it with its class."""
    generator = np.random.default_rng(0)
    types = [bind(node.type, sizes) for node in graph.inputs]
    inputs = [
        change_input(np.asarray(2 * generator.standard_normal(type_.shape)).astype(type_.dtype)) for type_ in types
    ]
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
            if exact and is_float(wanted.dtype):
                assert (np.signbit(values) == np.signbit(wanted))[wanted == 0].all(), "a zero changed its sign"


def changes(graph, rule):
    before, after = saturate(graph, []).terms, saturate(graph, [rule]).terms
    return (len(after.enodes), len(after.classes())) != (len(before.enodes), len(before.classes()))


@each_rule
def test_rule_fires_on_its_example(rule):
    assert rule.identity
    assert changes(sketch_graph(rule.fires, 0, symbolic=False)[0], rule)


@each_rule
def test_rule_fires_at_symbolic_sizes(rule):
    graph, _ = sketch_graph(rule.fires, 0, symbolic=True)
    assert symbols_in(tuple(graph.input_types.values())), "put a letter in a shape of `fires`"
    assert changes(graph, rule) == (rule.name not in NEED_STATIC_SHAPES)


@each_rule
def test_a_guarded_rule_has_an_example_that_it_refuses(rule):
    assert rule.holds_back or NoneType not in get_args(get_type_hints(rule.build)["return"])


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule.holds_back], ids=lambda rule: rule.name)
def test_guard_holds_the_rule_back(rule):
    assert not changes(sketch_graph(rule.holds_back, 0, symbolic=False)[0], rule)


@each_rule
@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_rule_keeps_values(rule, symbolic):
    for seed in range(5):
        graph, sizes = sketch_graph(rule.fires, seed, symbolic)
        check_classes(graph, saturate(graph, [rule]).terms, sizes, rule.exact)


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule.exact], ids=lambda rule: rule.name)
def test_exact_rule_keeps_infinities_nans_and_signed_zeros(rule):
    for seed in range(6):
        graph, sizes = sketch_graph(rule.fires, seed, symbolic=False)
        special = partial(with_special_values, generator=np.random.default_rng(seed))
        if seed % 3:
            graph = with_constants(graph, special if seed % 3 == 1 else lambda x: np.where(x == 0, -0.0, x))
        check_classes(graph, saturate(graph, [rule]).terms, sizes, exact=True, change_input=special)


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

"""Every small slice, pad, concat and reduction across a change of layout: whatever the rules equate must be equal."""

import itertools
import math

import numpy as np
import pytest

from egraph.core.facts import Facts
from egraph.core.saturate import saturate
from egraph.core.terms import Terms
from egraph.rules import RULES
from egraph.rules.blocks import slice_blocks
from tensor_ir import build
from tensor_ir.evaluate import run
from tensor_ir.graph import Graph, Node
from tensor_ir.layout import layout_transform
from tensor_ir.types import INT64, TensorType

MOVES = [rule for rule in RULES if rule.family in ("transpose", "reshape", "slice", "blocks")]
BLOCKS = [1, 2, 3, 4]
BATCH = 100


def spans(length):
    """Each distinct result of a Python slice, with every step that gives it, as (start, size, step)."""
    ends = [None, *range(length)]
    steps = [step for step in range(-length, length + 1) if step]
    taken = (range(length)[start:stop:step] for start, stop, step in itertools.product(ends, ends, steps))
    return sorted({(each[0], len(each), each.step if len(each) > 1 else 1) if each else (0, 0, 1) for each in taken})


def parameter(*shape):
    return build.parameter(str(shape), TensorType(INT64, shape))


def rules_used(inputs, outputs):
    """Checks each e-node against its class, on elements that are all distinct."""
    arrays = [np.random.default_rng(0).permutation(x.tensor.size).reshape(x.shape) * len(inputs) for x in inputs]
    arrays = [array + number for number, array in enumerate(arrays)]
    used = set()
    for start in range(0, len(outputs), BATCH):
        saturated = saturate(Graph(inputs, tuple(outputs[start : start + BATCH])), MOVES)
        assert saturated.stop_reason == "saturated"
        terms = saturated.terms
        pairs = [
            (terms.value(number), Node(e.node.op, [terms.value(x) for x in e.children]) if e.children else e.node)
            for number, enodes in terms.classes().items()
            for e in enodes
        ]
        values = run(Graph(inputs, tuple(itertools.chain(*pairs))), arrays)
        for (_, member), wanted, found in zip(pairs, values[::2], values[1::2], strict=True):
            assert np.array_equal(found, wanted), member.op
        used.update(equation.rule for equation in terms.equations)
    return used


def blocked_again(x, block):
    return layout_transform(x, f"CW->CW{math.gcd(x.shape[0], block)}c")


@pytest.mark.parametrize("block", range(2, 9))
def test_a_slice_crosses_exactly_when_it_takes_the_same_of_each_block(block):
    for count in (1, 2, 3):
        x, elements = parameter(count, block), np.arange(count * block)
        whole = build.reshape(x, [count * block])
        for start, size, step in spans(count * block):
            root, wanted = build.slice_axis(whole, 0, start, size, step), elements[start::step][:size]
            if root is not whole and size:
                facts = Facts(Graph((x,), (build.reshape(root, [size, 1]),)), Terms())
                moved = slice_blocks.build(root, root.op, whole, x, facts)
                assert (moved is not None) == (len(set(wanted // block)) * len(set(wanted % block)) == size)
                if moved is not None:
                    assert np.array_equal(*run(Graph((x,), (moved,)), [elements.reshape(x.shape)]), wanted)


@pytest.mark.parametrize(("count", "block"), [(1, 1), (3, 1), (1, 2), (2, 2), (1, 3), (2, 3), (1, 4), (2, 4)])
def test_slices_of_channels(count, block):
    x = parameter(count, 2, block)
    plain = layout_transform(x, f"CW{block}c->CW")
    outputs = [blocked_again(build.slice_axis(plain, 0, *span), block) for span in spans(count * block)]
    assert "slice-blocks" in rules_used((x,), outputs) or block == 1


def test_slices_of_channels_in_two_levels_of_blocks():
    x = parameter(2, 2, 2, 3)
    plain = layout_transform(x, "CW2c3c->CW")
    cuts = [build.slice_axis(plain, 0, *span) for span in spans(12)]
    assert "slice-blocks" in rules_used((x,), [build.reshape(cut, (*cut.shape, 1, 1)) for cut in cuts])


@pytest.mark.parametrize("block", BLOCKS)
def test_slices_of_a_blocked_tensor(block):
    x = parameter(5 * block, 2)
    blocked = layout_transform(x, f"CW->CW{block}c")
    cuts = [build.slice_axis(blocked, axis, *span) for axis in (0, 2) for span in spans(blocked.shape[axis])]
    outputs = [layout_transform(cut, f"CW{cut.shape[2]}c->CW") for cut in cuts if cut.shape[2]]
    assert rules_used((x,), outputs)


@pytest.mark.parametrize("block", BLOCKS)
def test_pads(block):
    x = parameter(2, 3, block)
    plain = layout_transform(x, f"CW{block}c->CW")
    amounts = itertools.product(range(2 * block + 1), range(2 * block + 1), (0, 1))
    outputs = [blocked_again(build.pad(plain, (low, side), (high, 0), -1), block) for low, high, side in amounts]
    assert "pad-blocks" in rules_used((x,), outputs)


@pytest.mark.parametrize("block", BLOCKS[:3])
def test_concats(block):
    blocked = [parameter(count, 3, block) for count in (1, 2)]
    others = [parameter(size, 3) for size in range(1, block + 2)]
    parts = [*(layout_transform(x, f"CW{block}c->CW") for x in blocked), *others]
    joins = [(pair, axis) for pair in itertools.product(parts, repeat=2) for axis in (0, 1)]
    outputs = [build.concat(pair, axis) for pair, axis in joins if pair[0].shape[1 - axis] == pair[1].shape[1 - axis]]
    assert "concat-blocks" in rules_used((*blocked, *others), [blocked_again(x, block) for x in outputs])


@pytest.mark.parametrize("block", BLOCKS)
def test_reductions(block):
    inputs = tuple(parameter(rows, count, 3, block) for rows in (1, 2) for count in (1, 2))
    choices = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]
    plain = [layout_transform(x, f"NCW{block}c->NCW") for x in inputs]
    outputs = [build.reduce(how, x, axes) for how in ("sum", "max") for x in plain for axes in choices]
    blocked = [layout_transform(x, f"NCW->NCW{math.gcd(x.shape[1], block)}c") for x in outputs]
    assert "reduce-blocks" in rules_used(inputs, blocked)

"""An op that no cost model has heard of still has a price on each of XLA's targets."""

import math

import pytest

from egraph.cost.accelerator import Accelerator
from egraph.cost.accelerator_profile import builtin_accelerators
from egraph.cost.estimate import estimate
from egraph.cost.profile import load_profile
from egraph.cost.roofline import Roofline
from tensor_ir.ops.base import Trait
from tensor_ir.ops.movement import Reshape
from tests.op_examples import EXAMPLES, graph_of

MODELS = {"cpu": Roofline(load_profile("cpu"))}
MODELS |= {profile.platform: Accelerator(profile) for profile in builtin_accelerators().values()}


@pytest.mark.parametrize("platform", MODELS)
def test_every_op_that_runs_has_a_price(platform):
    for op, *arrays in EXAMPLES:
        graph = graph_of(op, *arrays)
        if graph.outputs[0].tensor.size and not op.has(Trait.FREE) and not isinstance(op, Reshape):
            assert 0 < estimate(graph, MODELS[platform]).seconds < math.inf, op

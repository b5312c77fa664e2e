import jax
import numpy as np
import pytest

import eaves
from tests.eaves.frontends.stablehlo.functions import FUNCTIONS


def assert_same(actual, expected, tolerance=1e-4):
    """Element by element, which is stricter than the verifier."""
    for position, (ours, theirs) in enumerate(zip(actual, jax.tree.leaves(expected), strict=True)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), position
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, f"output {position}")
        else:
            wide = np.complex128 if theirs.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(
                ours.astype(wide), theirs.astype(wide), tolerance, tolerance, True, str(position)
            )


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_an_optimized_function_gives_what_xla_gives(function):
    arguments = FUNCTIONS[function]
    jitted = jax.jit(function)
    exported = jax.export.export(jitted)(*arguments)
    program = eaves.optimize(exported, verify=False).compile()
    outputs = program(dict(zip(program.inputs, arguments, strict=True)))
    assert_same(outputs.values(), jitted(*arguments))

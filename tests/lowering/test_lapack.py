import jax
import numpy as np
import pytest
from jax.lax import linalg

from lowering.stablehlo.custom_calls import call_target, check_platform
from lowering.stablehlo.modules import nested_ops, parse
from tensor_ir.errors import InvalidModelError


def everything(square, wide):
    return (
        [f(square) for f in (linalg.cholesky, linalg.eigh, linalg.eig, linalg.schur, linalg.hessenberg)],
        [f(x) for f in (linalg.lu, linalg.qr, linalg.svd) for x in (wide, wide.mT)],
        [linalg.svd(wide, full_matrices=False), linalg.svd(wide, compute_uv=False), linalg.tridiagonal(square)],
        [linalg.triangular_solve(square, wide, left_side=True), linalg.triangular_solve(square, wide.mT)],
        linalg.tridiagonal_solve(*square.swapaxes(0, -2), wide),
    )


@pytest.mark.parametrize(("batch", "dtype"), [((), np.float32), ((2,), np.complex64)])
def test_the_calls_that_jax_writes_fit_and_others_do_not(batch, dtype):
    text = jax.jit(everything).lower(np.ones((*batch, 3, 3), dtype), np.ones((*batch, 3, 5), dtype)).as_text()
    module = parse(text)
    check_platform(module, "cpu")
    calls = [op for op in nested_ops(module.operation) if call_target(op).startswith("lapack_")]
    assert len({call_target(op) for op in calls}) == 12
    for result in (result for op in calls for result in op.results):
        honest = result.type
        with module.context, jax.extend.mlir.ir.Location.unknown():
            result.set_type(type(honest).get([*honest.shape[:-1], 1], honest.element_type))
        with pytest.raises(InvalidModelError, match="do not fit"):
            check_platform(module, "cpu")
        result.set_type(honest)

"""Trying in another process what could crash or hang this one. That process imports no more than it needs."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

_CHILD = "import pickle, sys; function, arguments = pickle.load(sys.stdin.buffer); function(*arguments)"


def try_in_child(function: Callable[..., None], *arguments: Any) -> subprocess.CompletedProcess[bytes]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    request = pickle.dumps((function, arguments))
    return subprocess.run([sys.executable, "-P", "-c", _CHILD], input=request, capture_output=True, env=environment)


def require_parsable(modules: Sequence[bytes | str]) -> None:
    """MLIR's reader crashes on some damaged bytecode. This raises `ValueError` instead."""
    if try_in_child(_parse, modules).returncode < 0:
        raise ValueError("MLIR's reader crashes on it")


def _parse(modules: Sequence[bytes | str]) -> None:
    """As `lowering.stablehlo.modules.parse` does, without the second that importing JAX takes."""
    from jaxlib import _jax
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlirHlo, _sdy, _stablehlo

    registry, context = ir.DialectRegistry(), ir.Context()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    _mlirHlo.register_mhlo_dialect(context)
    for dialect in (_sdy, _chlo, _stablehlo):
        dialect.register_dialect(context)
    for data in modules:
        with suppress(RuntimeError, ValueError, ir.MLIRError):  # The caller meets the same error, and explains it.
            if isinstance(data, bytes):
                _jax.mlir.deserialize_portable_artifact(data, context)
            else:
                ir.Module.parse(data, context)

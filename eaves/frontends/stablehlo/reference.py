"""Running the untouched module under XLA."""

import faulthandler
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.errors import JaxRuntimeError

from eaves.frontends.source import CannotRunError, EndlessRunError
from eaves.frontends.stablehlo.load import StableHlo
from lowering.stablehlo.foreign import compile_module
from lowering.stablehlo.modules import with_shapes
from lowering.stablehlo.trial import try_in_child
from tensor_ir.errors import UnsupportedModelError


class Reference:
    """Compiled for the CPU at each set of shapes that it is called with."""

    def __init__(self, model: StableHlo, time_limit: float | None) -> None:
        self._model, self._time_limit = model, time_limit
        self._used = [argument for argument in model.arguments if argument.used]
        self._compiled: dict[tuple[Any, ...], Callable[..., Sequence[Any]]] = {}

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        arrays = [inputs[argument.name] for argument in self._used]
        shapes = tuple(array.shape for array in arrays)
        if shapes not in self._compiled:
            self._compiled[shapes] = self._compile(shapes)
        try:
            results = self._compiled[shapes](*arrays)
        except JaxRuntimeError as error:
            raise CannotRunError(brief(error)) from None
        return dict(zip(self._model.output_names, map(np.asarray, results), strict=True))

    def _compile(self, shapes: Sequence[Sequence[int]]) -> Callable[..., Sequence[Any]]:
        try:
            data = with_shapes(self._model.bytecode(), shapes) if self._model.polymorphic else self._model.bytecode()
        except RuntimeError as error:
            raise CannotRunError(brief(error)) from None
        try:
            run = compile_module(data)
        except UnsupportedModelError as error:
            raise CannotRunError(str(error)) from None
        except JaxRuntimeError as error:
            raise UnsupportedModelError(f"XLA cannot compile the module as it is: {brief(error)}") from None

        def run_if_it_ends(*arrays: Any) -> Sequence[Any]:
            if self._time_limit is not None:
                _require_end(data, arrays, self._time_limit)
            return run(*arrays)

        return run_if_it_ends


def brief(error: Exception) -> str:
    """Without the place in the author's source, and the listing of the op."""
    return str(error).split("error: ", 1)[-1].partition("\n")[0][:400]


def _require_end(data: bytes, arrays: Sequence[Any], seconds: float) -> None:
    """A run of XLA cannot be interrupted, so it is tried first in a process that stops itself."""
    trial = try_in_child(_try_run, data, arrays, seconds)
    if trial.returncode and b"Timeout (" in trial.stderr:
        raise EndlessRunError(f"a run had not ended after {seconds:g} s")


def _try_run(data: bytes, arrays: Sequence[Any], seconds: float) -> None:
    run = compile_module(data)
    faulthandler.dump_traceback_later(seconds, exit=True)
    run(*arrays)

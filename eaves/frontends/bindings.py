"""Fitting the options that name inputs to the model's own inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir

from eaves.frontends.onnx.declared import DeclaredDims, declared_dims, dims_text
from eaves.options import Options
from tensor_ir.binding import as_input
from tensor_ir.errors import InvalidInputError, InvalidOptionError, MissingShapesError, unknown_name

Shape: TypeAlias = tuple[int | str, ...]

_MAX_SHOWN = 12


@dataclass(frozen=True)
class Bindings:
    shapes: dict[str, Shape]
    samples: dict[str, Any]
    constants: dict[str, Any]


def bind_inputs(declared: Mapping[str, onnx_ir.Value], options: Options, needs_shapes: bool) -> Bindings:
    for option in ("input_shapes", "sample_inputs", "constants"):
        for name in getattr(options, option):
            if name not in declared:
                raise InvalidOptionError(f"{option}: {unknown_name('input', name, declared)}")
    constants = _arrays("constants", options.constants, declared)
    samples = _arrays("sample_inputs", options.sample_inputs, declared)
    samples = {name: value for name, value in samples.items() if name not in constants}
    if not needs_shapes:
        return Bindings(options.input_shapes, samples, constants)
    return Bindings(_settled_shapes(declared, options.input_shapes, samples, constants), samples, constants)


def _arrays(option: str, given: Mapping[str, Any], declared: Mapping[str, onnx_ir.Value]) -> dict[str, Any]:
    arrays = {}
    for name, value in given.items():
        type_ = declared[name].type
        if not isinstance(type_, onnx_ir.TensorType):
            arrays[name] = value
        elif type_.dtype == onnx_ir.DataType.STRING:
            arrays[name] = np.array(value, str).astype(object)
        else:
            try:
                # A copy, since weights are read late and the caller may have changed the array by then.
                arrays[name] = np.array(as_input(name, value, type_.dtype.numpy(), convert=True), order="C")
            except InvalidInputError as error:
                raise InvalidOptionError(f"{option}: {error}") from None
            _require_fit(option, declared[name], arrays[name].shape)
    return arrays


def _require_fit(option: str, value: onnx_ir.Value, shape: Shape) -> None:
    dims = declared_dims(value)
    if dims is not None and (
        len(dims) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(dims, shape, strict=True))
    ):
        raise InvalidOptionError(f"{option}: input {value.name!r} is {dims_text(dims)}, not {dims_text(list(shape))}")


def _settled_shapes(
    declared: Mapping[str, onnx_ir.Value],
    asked: Mapping[str, Shape],
    samples: Mapping[str, Any],
    constants: Mapping[str, Any],
) -> dict[str, Shape]:
    """A shape for each input with dynamic dims. What is said of a named dim holds wherever the model uses it."""
    seen = {name: x.shape for name, x in {**samples, **constants}.items() if isinstance(x, np.ndarray)}
    said: dict[str, int | str] = {}
    for name, shape in (*seen.items(), *asked.items()):
        said.update(
            (a, b) for a, b in zip(declared_dims(declared[name]) or (), shape, strict=False) if isinstance(a, str)
        )
    shapes, unsettled = dict(asked), {}
    for name, value in declared.items():
        dims = declared_dims(value)
        if name in asked or name in constants or not isinstance(value.type, onnx_ir.TensorType):
            continue
        if name in seen:
            names = [said[dim] if isinstance(dim, str) else None for dim in dims or [None] * len(seen[name])]
            shapes[name] = tuple(a if isinstance(a, str) else b for a, b in zip(names, seen[name], strict=True))
        elif value.const_value is None:
            settled = tuple(said.get(dim) if isinstance(dim, str) else dim for dim in dims or ())
            if dims is None or None in settled:
                unsettled[name] = dims
            elif list(settled) != dims:
                shapes[name] = tuple(dim for dim in settled if dim is not None)
    if unsettled:
        raise MissingShapesError(_needs_shapes(unsettled), unsettled)
    return shapes


def _needs_shapes(unsettled: Mapping[str, DeclaredDims]) -> str:
    lines = [f"  {name}: {dims_text(dims)}" for name, dims in unsettled.items()]
    if len(lines) > _MAX_SHOWN:
        lines[_MAX_SHOWN:] = [f"  and {len(lines) - _MAX_SHOWN} more"]
    name, dims = next(iter(unsettled.items()))
    dims = [None, None] if dims is None else dims
    fixed = tuple(dim if isinstance(dim, int) else 128 if axis else 1 for axis, dim in enumerate(dims))
    first = next(axis for axis, dim in enumerate(dims) if not isinstance(dim, int))
    kept = (*fixed[:first], "length" if first else "batch", *fixed[first + 1 :])
    return "\n".join(
        [
            "XLA needs to be told the dynamic dims of these inputs:",
            *lines,
            f"Fix them, as in --input-shape {name}:{','.join(map(str, fixed))} (input_shapes={ {name: fixed} }), "
            "or give sample inputs.",
            f"A dim given as a name stays dynamic, as in --input-shape {name}:{','.join(map(str, kept))}.",
        ]
    )

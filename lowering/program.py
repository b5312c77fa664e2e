"""A graph that can be called."""

import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from lowering.buffers import take_from_device, to_device
from lowering.compile import RANDOM_SEED, Compiler, compile_graph, device
from lowering.trace import argument_weights, draws_random
from tensor_ir.binding import bind_graph, sizes_from_shapes, symbols_in
from tensor_ir.dims import static
from tensor_ir.errors import InvalidInputError, TypeRuleError
from tensor_ir.feeds import as_input
from tensor_ir.graph import Graph
from tensor_ir.spelling import listed, unknown_name
from tensor_ir.types import Array, TensorType
from tensor_ir.weights import Weight

MAX_CACHED_SHAPES = 32
"""How many executables a program with dynamic dims keeps. The least recently used goes first."""

_Shapes = tuple[tuple[int, ...], ...]


@dataclass
class Executable:
    """A program, compiled for one set of input shapes."""

    compiled: Compiled
    seconds: float
    last_use: int = 0

    @property
    def memory_bytes(self) -> int:
        memory: Any = self.compiled.memory_analysis()
        return int(memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes)


class Program:
    """A model compiled by XLA, with its weights on the device. Threads may share one.

    With fixed shapes it compiles at once; with dynamic dims, on the first call at each set of shapes.
    """

    def __init__(self, graph: Graph, compiler: Compiler = compile_graph) -> None:
        self.graph = graph
        self.inputs: Mapping[str, TensorType] = MappingProxyType(
            {name: node.tensor for name, node in zip(graph.input_types, graph.inputs, strict=True)}
        )
        self.outputs: Mapping[str, TensorType] = MappingProxyType(
            {name: node.tensor for name, node in zip(graph.output_names, graph.outputs, strict=True)}
        )
        self.device_kind: str = device().device_kind
        self.polymorphic = bool(symbols_in(tuple(self.inputs.values())))
        self._compiler = compiler
        self._compiling = threading.Lock()
        self._executables: dict[_Shapes, Executable] = {}
        self._seeded = draws_random(graph)
        if not self.polymorphic:
            self._executable_for(tuple(static(type_.shape) for type_ in self.inputs.values()))
        arguments = argument_weights(graph)
        self._placed = {w: to_device(w.load()) for w in dict.fromkeys([*arguments, *graph.defaults.values()])}
        self._weights = [self._placed[weight] for weight in arguments]

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run on arrays by name. The results are the caller's own, in the model's order and dtypes."""
        return {name: take_from_device(result) for name, result in self.on_device(inputs).items()}

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
        """The same, giving JAX arrays that may still be being computed."""
        arguments = self._arguments(inputs)
        executable = self._executable_for(tuple([array.shape for array in arguments]))
        if self._seeded:
            arguments.append(np.frombuffer(os.urandom(RANDOM_SEED.nbytes), RANDOM_SEED.dtype))
        with jax.enable_x64(True):
            results = executable.compiled(*arguments, *self._weights)
        return dict(zip(self.graph.output_names, results, strict=True))

    @property
    def executables(self) -> list[Executable]:
        """What has been compiled so far and is still kept, oldest first."""
        return list(self._executables.values())

    def weight_values(self, weight: Weight) -> Array:
        """A weight of the graph, without computing or reading it again."""
        return np.asarray(self._placed[weight]) if weight in self._placed else weight.load()

    def _arguments(self, inputs: Mapping[str, Any]) -> list[Any]:
        if not isinstance(inputs, Mapping):
            raise InvalidInputError(
                f"a program takes a mapping of name to array, not {type(inputs).__name__}. "
                f"The inputs are: {listed(self.inputs)}"
            )
        for name in inputs:
            if name not in self.inputs:
                raise InvalidInputError(unknown_name("input", name, self.inputs))
        arguments = []
        for name, type_ in self.inputs.items():
            if name in inputs:
                value = inputs[name]
                fits = isinstance(value, np.ndarray | jax.Array) and value.dtype == type_.dtype
                arguments.append(value if fits else as_input(name, value, type_.dtype))
            elif name in self.graph.defaults:
                arguments.append(self._placed[self.graph.defaults[name]])
            else:
                raise InvalidInputError(f"input {name!r} is missing: it must be {type_}")
        return arguments

    def _executable_for(self, shapes: _Shapes) -> Executable:
        # Shapes that are here have been checked. A call at them never waits for another thread's compilation.
        executable = self._executables.get(shapes)
        if executable is None:
            with self._compiling:
                executable = self._executables.get(shapes) or self._compile(shapes)
        executable.last_use = time.monotonic_ns()
        return executable

    def _compile(self, shapes: _Shapes) -> Executable:
        start = time.perf_counter()
        sizes = sizes_from_shapes(self.graph, dict(zip(self.inputs, shapes, strict=True)))
        try:
            graph = bind_graph(self.graph, sizes)
        except TypeRuleError as error:
            given = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise InvalidInputError(f"the model cannot run at {given}: {error}") from None
        executable = Executable(self._compiler(graph), time.perf_counter() - start)
        if len(self._executables) >= MAX_CACHED_SHAPES:
            del self._executables[min(self._executables, key=lambda kept: self._executables[kept].last_use)]
        self._executables[shapes] = executable
        return executable

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{k}: {v}" for k, v in side.items()) for side in (self.inputs, self.outputs))
        return f"<Program ({inputs}) -> ({outputs})>"

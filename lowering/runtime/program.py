"""A graph that can be called."""

import os
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from lowering.devices import ON_CPU, CompileSettings, device
from lowering.runtime.analysis import ExecutableStats
from lowering.runtime.buffers import place_weights, take_from_device
from lowering.runtime.traced import call_traced
from lowering.to_jax.compile import RANDOM_SEED, Compiler, compile_graph, donated_positions
from lowering.to_jax.trace import argument_weights, draws_random
from tensor_ir.binding import as_input, bind_graph, sizes_from_shapes, symbols_in
from tensor_ir.dims import static
from tensor_ir.errors import InvalidInputError, TypeRuleError, listed, unknown_name
from tensor_ir.graph import Graph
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
    donated: tuple[int, ...]
    last_use: int = 0

    @property
    def memory_bytes(self) -> int:
        return ExecutableStats.of(self.compiled).memory_bytes


class Program:
    """A model compiled by XLA, with its weights on the device. Threads may share one.

    With fixed shapes it compiles at once; with dynamic dims, on the first call at each set of shapes.
    """

    def __init__(self, graph: Graph, compiler: Compiler | None = None, settings: CompileSettings = ON_CPU) -> None:
        self.graph, self.settings = graph, settings
        self.inputs: Mapping[str, TensorType] = MappingProxyType(
            {name: node.tensor for name, node in zip(graph.input_types, graph.inputs, strict=True)}
        )
        self.outputs: Mapping[str, TensorType] = MappingProxyType(
            {name: node.tensor for name, node in zip(graph.output_names, graph.outputs, strict=True)}
        )
        self.device_kind: str = device(settings.platform).device_kind
        self.polymorphic = bool(symbols_in(tuple(self.inputs.values())))
        self._compiler = compiler or partial(compile_graph, settings=settings)
        self._compiling = threading.Lock()
        self._executables: dict[_Shapes, Executable] = {}
        self._seeded = draws_random(graph)
        if not self.polymorphic:
            self._executable_for(tuple(static(type_.shape) for type_ in self.inputs.values()))
        arguments = argument_weights(graph)
        self._placed = place_weights([*arguments, *graph.defaults.values()], settings.platform)
        self._own_arrays = {id(array) for array in self._placed.values()}
        self._weights = [self._placed[weight] for weight in arguments]

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run on arrays by name. The results are the caller's own, in the model's order and dtypes."""
        return {name: take_from_device(result) for name, result in self.on_device(inputs).items()}

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
        """The same, giving JAX arrays that may still be being computed. It can be called under `jax.jit`.

        A JAX array given for a donated input is used up: it is deleted, and its memory holds an output.
        """
        arguments = self._arguments(inputs)
        if any(isinstance(array, jax.core.Tracer) for array in arguments):
            traced = call_traced(self.graph, self.settings, arguments, self._weights)
            return dict(zip(self.graph.output_names, traced, strict=True))
        executable = self._executable_for(tuple([array.shape for array in arguments]))
        if executable.donated:
            self._ready_for_donation(arguments, executable.donated)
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

    def _ready_for_donation(self, arguments: list[Any], donated: tuple[int, ...]) -> None:
        """A default value, or an array that is given twice, is still needed. XLA itself copies a NumPy array."""
        uses = Counter(map(id, arguments))
        for position in donated:
            array = arguments[position]
            if isinstance(array, np.ndarray):
                continue
            if array.is_deleted():
                raise InvalidInputError(
                    f"input {list(self.inputs)[position]!r} was donated to an earlier call, and is gone: "
                    "pass the output of that call instead"
                )
            if uses[id(array)] > 1 or id(array) in self._own_arrays:
                with jax.enable_x64(True):
                    arguments[position] = array.copy()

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
        compiled = self._compiler(graph)
        executable = Executable(compiled, time.perf_counter() - start, donated_positions(graph, self.settings.donate))
        if len(self._executables) >= MAX_CACHED_SHAPES:
            del self._executables[min(self._executables, key=lambda kept: self._executables[kept].last_use)]
        self._executables[shapes] = executable
        return executable

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{k}: {v}" for k, v in side.items()) for side in (self.inputs, self.outputs))
        return f"<Program ({inputs}) -> ({outputs})>"

"""Executables that this user compiled on this machine, kept for the next process."""

import hashlib
import json
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jax.errors import JaxRuntimeError
from jax.stages import Compiled

from eaves.bundle.manifest import EXECUTABLE
from eaves.files import cache_folder, replacing
from lowering.devices import CompileSettings
from lowering.runtime.native import dump_executable, fingerprint, load_executable
from lowering.to_jax.compile import compile_lowered, lower, xla_options
from lowering.to_jax.trace import argument_weights
from tensor_ir.graph import Graph
from tensor_ir.serialize import stored_weights
from tensor_ir.sizes.serving import Serving

MAX_CACHE_BYTES = 1 << 30

_DIGEST_BYTES = hashlib.sha256().digest_size


def executables_folder() -> Path:
    return cache_folder() / "executables"


def compile_cached(graph: Graph, settings: CompileSettings) -> Compiled:
    entry = _Entry(graph, settings)
    if (stored := entry.read()) is not None:
        return load_executable(stored, graph, settings)
    compiled = compile_lowered(entry.lowered, entry.options)
    with suppress(JaxRuntimeError):  # XLA cannot write one whose temporaries it has split into several heaps.
        entry.write(dump_executable(compiled))
    return compiled


def executable_bytes(graph: Graph, compiled: Compiled, settings: CompileSettings) -> bytes | None:
    """XLA's bytes depend on what the process compiled before, so the first for this graph are kept and reused."""
    entry = _Entry(graph, settings)
    if (data := entry.read()) is None:
        # A program that sorts cannot be written once it has run, and one with several heaps not at all.
        with suppress(JaxRuntimeError):
            data = dump_executable(compiled)
        with suppress(JaxRuntimeError):
            data = data or dump_executable(compile_lowered(entry.lowered, entry.options))
            entry.write(data)
    return data


def executable_names(graph: Graph, serving: Serving) -> Callable[[Graph], str]:
    """Where a bundle has the executable of a graph of fixed shapes that is made from its own.

    That of a bucket is named after how it is called, so a version of Eaves that pads otherwise does not find it.
    """
    if not serving.buckets:
        return lambda _: EXECUTABLE
    stored = stored_weights(graph, [bucket.graph for bucket in serving.buckets])
    positions = {weight: position for position, weight in enumerate(stored)}

    def name(fixed: Graph) -> str:
        ends = [{name: str(x.type) for name, x in side.items()} for side in (fixed.named_inputs, fixed.named_outputs)]
        call = json.dumps([ends, [positions[weight] for weight in argument_weights(fixed)]])
        return f"executables/{hashlib.sha256(call.encode()).hexdigest()[:32]}.bin"

    return name


class _Entry:
    """The key is the module that Eaves lowered just now, so a bundle cannot choose what is loaded.

    The cache only saves time: one that is unusable, full or damaged is passed over.
    """

    def __init__(self, graph: Graph, settings: CompileSettings) -> None:
        self.lowered, self.options = lower(graph, settings), xla_options(graph, settings)
        # Arguments that go unused are not in the module, so the signature is part of the key.
        identity = [fingerprint(settings), self.options, os.environ.get("XLA_FLAGS")]
        identity += [str(self.lowered.in_avals), self.lowered.as_text()]
        folder = _private_folder()
        self._path = folder and folder / hashlib.sha256(json.dumps(identity).encode()).hexdigest()

    def read(self) -> bytes | None:
        if self._path is not None:
            with suppress(OSError):
                stored = self._path.read_bytes()
                digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
                if hashlib.sha256(data).digest() == digest:
                    os.utime(self._path)
                    return data
        return None

    def write(self, data: bytes) -> None:
        if self._path is not None:
            with suppress(OSError):
                with replacing(self._path) as file:
                    file.write(hashlib.sha256(data).digest() + data)
                _trim(self._path.parent)


def _private_folder() -> Path | None:
    """Whoever can write to the cache can run code as this user."""
    folder = executables_folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    shared = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
    return None if shared else folder


def _trim(folder: Path) -> None:
    """Drop the least recently used entries beyond the limit."""
    total = 0
    for status, path in sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda pair: -pair[0].st_mtime):
        total += status.st_size
        if total > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)

"""Running a bundle, and turning one into StableHLO."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path

from jax.errors import JaxRuntimeError

from eaves.bundle.archive import open_bundle
from eaves.bundle.cache import compile_cached
from eaves.bundle.manifest import EXECUTABLE, Manifest
from eaves.files import refusing_unwritable, replacing
from lowering.devices import CompileSettings
from lowering.kernels.library import Missing, find_library
from lowering.runtime.native import fingerprint, load_executable
from lowering.runtime.program import Program
from lowering.stablehlo.foreign import admit
from lowering.to_jax.export import self_contained
from tensor_ir.errors import InvalidOptionError
from tensor_ir.limits import MAX_THREADS
from tensor_ir.ops.kernels.expansion import has_kernels, without_kernels
from tensor_ir.weights import Weight


def load(path: str | PathLike[str], *, trust: bool = False, threads: int | None = None) -> Program:
    """The program in a `.eaves` bundle, compiled from its graph through a local cache.

    `trust` runs the bundle's own executable, where it fits this machine. That is native code, which can do
    whatever this process can. A bundle for a GPU or a TPU needs one: it never runs on the CPU instead.
    `threads` replaces the limit that a CPU program was optimized with.
    """
    if threads is not None and not (isinstance(threads, Integral) and 1 <= threads <= MAX_THREADS):
        raise InvalidOptionError(f"threads is a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    with open_bundle(Path(path)) as bundle:
        settings = _settings(bundle.manifest)
        if threads is not None:
            if settings.platform != "cpu":
                raise InvalidOptionError(f"threads applies to the CPU, and this is for a {settings.platform.upper()}")
            settings = replace(settings, threads=int(threads))
        here = fingerprint(settings)
        graph = bundle.graph()
        admit(graph, trust)
        if has_kernels(graph) and isinstance(library := find_library(), Missing):
            warnings.warn(f"{path} runs slower than it could, as {library}", RuntimeWarning, stacklevel=2)
            graph = without_kernels(graph)
        elif trust and bundle.manifest.executable == here:
            executable = bundle.member(EXECUTABLE)
            with suppress(JaxRuntimeError):  # One that was compiled without the device may not fit it after all.
                return Program(graph, lambda static: load_executable(executable, static, settings), settings)
        return Program(graph, partial(compile_cached, settings=settings), settings)


def _settings(manifest: Manifest) -> CompileSettings:
    return CompileSettings(manifest.platform, manifest.precision, manifest.donate, manifest.threads, manifest.exact)


def export_stablehlo(bundle: str | PathLike[str], path: str | PathLike[str]) -> None:
    """Write a bundle's model, weights embedded, as `.mlir` text or `.mlirbc` bytecode."""
    path = Path(path)
    if path.suffix.lower() not in (".mlir", ".mlirbc"):
        raise InvalidOptionError(f"cannot save {path}: StableHLO is written as .mlir or .mlirbc")
    with open_bundle(Path(bundle)) as opened, refusing_unwritable(path), replacing(path) as file:
        file.write(
            self_contained(
                opened.graph(), Weight.load, _settings(opened.manifest), as_text=path.suffix.lower() == ".mlir"
            )
        )

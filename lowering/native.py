"""Executables as bytes. They are pickles that hold machine code: load none from a source that is not trusted."""

import platform
from functools import cache

import jax
import jaxlib.version
from jax.experimental import serialize_executable
from jax.stages import Compiled
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from lowering.compile import XLA_OPTIONS, argument_types, device
from tensor_ir.graph import Graph


def fingerprint() -> dict[str, str]:
    """What must be the same where an executable is made and where it is loaded."""
    return {**_machine(), "xla_options": repr(sorted(XLA_OPTIONS.items()))}


@cache
def _machine() -> dict[str, str]:
    return {
        "jax": jax.__version__,
        "jaxlib": jaxlib.version.__version__,
        "python": ".".join(platform.python_version_tuple()[:2]),
        "platform": f"{platform.system()} {platform.machine()} {device().platform} {device().device_kind}",
        "cpu_features": " ".join(sorted(name for name, present in __cpu_features__.items() if present)),
    }


def dump_executable(compiled: Compiled) -> bytes:
    data: bytes = serialize_executable.serialize(compiled)[0]
    return data


def load_executable(data: bytes, graph: Graph) -> Compiled:
    arguments = jax.tree.structure(((0,) * len(argument_types(graph)), {}))
    results = jax.tree.structure((0,) * len(graph.outputs))
    with jax.enable_x64(True):
        compiled: Compiled = serialize_executable.deserialize_and_load(
            data, arguments, results, device().client, [device()]
        )
    return compiled

"""What a StableHLO module may hold. A custom call runs native code, so a stranger's module gets only known ones."""

import re
from typing import Any

from jaxlib import xla_client

from lowering.jax_internals import STABLE_CUSTOM_CALLS, initialize_lapack
from lowering.stablehlo.lapack import check_buffers
from lowering.stablehlo.modules import nested_ops
from tensor_ir.errors import UnsupportedModelError

_KNOWN_OPS = re.compile(r"(stablehlo|chlo|sdy)\.\w+|func\.(func|call|return)")
_HOST_OPS = frozenset(f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv"))
_HOST_CALLS = re.compile(r".*python.*callback.*|tf\.call_tf_function")

_CARRY_KERNELS = frozenset({"tpu_custom_call", "mosaic_gpu_v2"})
"""Stable, but each holds the code that it runs."""
_PLAIN_OPS = frozenset({"mhlo.erf", "mhlo.tan", "mhlo.topk"})
"""Older JAX wrote these ops as custom calls when it serialized a module, after its own check."""
_STABLE = frozenset(STABLE_CUSTOM_CALLS) - _CARRY_KERNELS | _PLAIN_OPS

_PLATFORMS = {
    "cpu": re.compile(r"lapack_"),
    "cuda": re.compile(r"cu|__cu|mosaic_gpu|__gpu"),
    "rocm": re.compile(r"hip"),
    "tpu": re.compile(r"tpu_|LuDecomposition$"),
}


def call_target(op: Any) -> str:
    """The function that an op calls, if it is a custom call."""
    if op.name != "stablehlo.custom_call":
        return ""
    return str(op.attributes["call_target_name"].value_bytes.decode(errors="replace"))


def check_module(module: Any, trust: bool) -> None:
    """Refuse effects, which no optimized graph keeps, and without `trust` the custom calls that are not stable."""
    for op in nested_ops(module.operation):
        target = call_target(op)
        if not _KNOWN_OPS.fullmatch(op.name):
            raise UnsupportedModelError(f"the op {op.name} is not StableHLO; convert the module to StableHLO first")
        if op.name == "stablehlo.custom_call" and target not in _STABLE and not trust:
            raise UnsupportedModelError(
                f"the custom call {target!r} is not among those that JAX's export deems stable and that hold no code, "
                "so it is not taken from a stranger. Write that step in plain JAX, or, if you trust the file, "
                "optimize it on your own machine and load its bundle with trust=True"
            )
        if op.name in _HOST_OPS or _HOST_CALLS.fullmatch(target) or _has_effect(op, target):
            raise UnsupportedModelError(
                f"{target or op.name} has an effect or calls the host, and Eaves optimizes only pure functions. "
                "Move callbacks, debug prints, infeed and outfeed out of the function"
            )
        if target.startswith("lapack_"):
            # JAX does this only when it lowers such a call itself. Without it the call crashes.
            initialize_lapack()  # type: ignore[no-untyped-call]


def _has_effect(op: Any, target: str) -> bool:
    marked = "has_side_effect" in op.attributes and op.attributes["has_side_effect"].value
    return bool(marked and target != "shape_assertion")


def check_platform(module: Any, platform: str) -> None:
    """Refuse the custom calls that this platform lacks, or that would run past their buffers."""
    for op in nested_ops(module.operation):
        if (target := call_target(op)).startswith("lapack_"):
            check_buffers(op, target)
        if not target or (platform == "cpu" and target in xla_client.custom_call_targets("cpu")):
            continue
        home = next((name for name, prefix in _PLATFORMS.items() if prefix.match(target)), None)
        if home not in (None, platform):
            raise UnsupportedModelError(
                f"the custom call {target!r} exists only on platform {home}, and this is {platform}. Export the "
                "function for the platform that it will run on; to compile for an absent device, turn verify off"
            )
        if platform == "cpu" and target not in _STABLE:
            raise UnsupportedModelError(
                f"no handler is registered for the custom call {target!r}: call jax.ffi.register_ffi_target first"
            )

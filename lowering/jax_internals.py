"""Every name that Eaves takes from JAX's private modules, so that a new release of JAX breaks only this file."""

from jax._src import hardware_utils
from jax._src.config import jax_platforms, traceback_in_locations_limit, use_simplified_jaxpr_constants
from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention  # That of jax.nn takes only one layout.
from jax._src.export import serialization_generated as export_schema
from jax._src.export._export import _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE as STABLE_CUSTOM_CALLS
from jax._src.export._export import call_exported_p
from jax._src.export.serialization import _deserialize_exported as deserialize_exported
from jax._src.lax.linalg import initialize_lapack

__all__ = [
    "STABLE_CUSTOM_CALLS",
    "call_exported_p",
    "deserialize_exported",
    "dot_product_attention",
    "export_schema",
    "hardware_utils",
    "initialize_lapack",
    "jax_platforms",
    "traceback_in_locations_limit",
    "use_simplified_jaxpr_constants",
]

import jax
import pytest


@pytest.fixture(autouse=True)
def _quick_compilation():
    """These tests compile hundreds of kernels and run each once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)

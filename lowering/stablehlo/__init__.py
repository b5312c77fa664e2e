"""StableHLO modules: parsing them, checking their custom calls, and calling one from JAX."""

"""StableHLO in: MLIR text, bytecode and `jax.export`."""

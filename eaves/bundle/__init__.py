"""The `.eaves` file: a zip of a manifest, the optimized graph and its weights."""
